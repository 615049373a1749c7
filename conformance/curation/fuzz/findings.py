"""Failures that share a cause."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten

from conformance.curation.fuzz.shrinking import Draw
from conformance.errors import printable
from conformance.results.case import CaseResult
from conformance.results.text import counted
from conformance.spec import Case
from conformance.spec.base import kind
from conformance.spec.needs import needs

_WORTH_A_LOOK = ("fail", "error", "inconclusive")
# Shrinking ends at these whatever the cause is, so they say nothing about it.
_LEAST = frozenset({"linear", "mse", "sgd"})


def symptom(result: CaseResult) -> str:
    """What has to stay the same while a case shrinks. Empty if nothing is wrong."""
    if result.status not in _WORTH_A_LOOK:
        return ""
    if result.status == "fail":
        return f"wrong at stage {result.stage}"
    first_line = next(iter(result.contract or result.message.strip().splitlines()), result.status)
    return shorten(re.sub(r"\b(0x[\da-f]+|\d+([.,] ?\d+)*)\b", "N", first_line), 100, placeholder=" …")


@dataclass
class Finding:
    folder: Path
    smallest: Draw
    result: CaseResult  # of the smallest case
    drawn: dict[str, Case] = field(default_factory=dict)  # by name, all that have this cause
    remarks: list[str] = field(default_factory=list)
    in_any_mode: bool = False  # it shows in the default mode

    @property
    def takes(self) -> frozenset[str]:
        """What the smallest case uses, and so what the failure needs."""
        case = self.smallest.case
        beyond = needs(case) - _LEAST
        in_update = self.result.stage == "update" and kind(case.optimizer) == "sgd"
        return beyond | {"sgd"} if in_update else beyond

    @property
    def cause(self) -> str:
        uses = ", ".join(sorted(self.takes)) or f"an input of shape {self.smallest.case.data.shape}"
        return f"{symptom(self.result)}, with {uses}"

    def text(self) -> str:
        heading = f"{self.cause} ({counted(len(self.drawn), 'draw')})"
        lines = [self.result.summary(), *(f"  {line}" for line in (*self.remarks, f"files: {self.folder}"))]
        return "\n".join([printable(heading), *lines, ""])

    def is_like(self, other: "Finding") -> bool:
        return (self.cause, self.result.mode) == (other.cause, other.result.mode)

    def fits(self, case: Case, result: CaseResult) -> bool:
        """Whether it could be the cause of this result too."""
        same_mode = self.in_any_mode or result.mode == self.result.mode
        return same_mode and symptom(result) == symptom(self.result) and self.takes <= needs(case)
