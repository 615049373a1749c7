"""What a run stores about its backend, so that a report can explain it without the adapter."""

from typing import Literal

from msgspec import Struct

Standing = Literal["confirmed", "reported", "our reading"]


class Difference(Struct, frozen=True, kw_only=True):
    """Something that a port to or from this backend has to allow for."""

    subject: str  # what it is about, in words that backends share
    fault: str = ""  # of a convention; a translation has none
    summary: str = ""
    standard: str = ""  # the spec's formula
    formula: str = ""  # the backend's
    remedy: str = ""
    case: str = ""  # of a translation: one that uses it
    modes: str = ""  # empty for all
    versions: str = ""


class Bug(Struct, frozen=True, kw_only=True):
    """A known bug of this backend."""

    name: str
    summary: str
    remedy: str = ""
    modes: str = ""  # empty for all
    versions: str = ""
    report: str = ""  # where it is reported upstream
    standing: Standing = "our reading"
    script: str = ""  # shows it with the framework alone


class Guide(Struct, frozen=True, kw_only=True):
    """What is declared about a backend, for the versions and the device of one run."""

    install: str  # a command
    differences: tuple[Difference, ...] = ()
    bugs: tuple[Bug, ...] = ()
