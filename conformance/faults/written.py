"""The formulas of the faults that frameworks have by design, written out for a reader."""

from typing import NamedTuple


class Subject(NamedTuple):
    """Faults that replace one formula share a subject, so that a port sets them against each other."""

    title: str
    standard: str
    instead: dict[str, str]  # by fault


SUBJECTS = (
    Subject(
        "RMSprop's denominator",
        "√v + eps",
        {"rmsprop-eps-inside-root": "√(v + eps)"},
    ),
)
SUBJECT_OF = {fault: subject for subject in SUBJECTS for fault in subject.instead}
