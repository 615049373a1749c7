"""Failures that share a cause."""

import operator
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten

from conformance.curation.fuzz.draws import Draw
from conformance.curation.fuzz.reproducing import SCRIPT
from conformance.errors import printable
from conformance.report.paths import without_paths
from conformance.results.case import CaseResult
from conformance.results.run import FuzzFinding
from conformance.results.text import counted, without_numbers
from conformance.spec import Case
from conformance.spec.base import kind
from conformance.spec.needs import needs

_WORTH_A_LOOK = ("fail", "error", "inconclusive")
_LONGEST_HEADLINE = 100
# Shrinking ends at these whatever the cause is, so they say nothing about it.
_LEAST = frozenset({"linear", "mse", "sgd"})


def symptom(result: CaseResult) -> str:
    """What has to stay the same while a case shrinks. Empty if nothing is wrong."""
    return without_numbers(_headline(result))[:_LONGEST_HEADLINE]


def _headline(result: CaseResult) -> str:
    if result.status not in _WORTH_A_LOOK:
        return ""
    if result.status == "fail":
        return f"wrong at stage {result.stage}"
    return next(iter(result.contract or result.message.strip().splitlines()), result.status)


@dataclass
class Finding:
    folder: Path
    smallest: Draw
    result: CaseResult  # of the smallest case
    drawn: dict[str, Case] = field(default_factory=dict)  # by name, all that have this cause
    remarks: list[str] = field(default_factory=list)
    is_shrunk: bool = False  # as far as it goes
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
        headline = shorten(_headline(self.result), _LONGEST_HEADLINE, placeholder=" …")
        if not self.is_shrunk:
            return f"{headline}, in a case that is not fully shrunk"
        sizes = (
            f"{name}={size}" for name, size in self.smallest.sizes.items() if not name.startswith("length")
        )
        uses = [*sorted(self.takes), *sizes, f"an input of shape {self.smallest.case.data.shape}"]
        return f"{headline}, with {', '.join(uses)}"

    @property
    def explanation(self) -> str:
        return "; ".join(self.result.diagnosis) or self.cause

    def text(self) -> str:
        heading = f"{self.cause} ({counted(len(self.drawn), 'draw')})"
        lines = [self.result.summary(), *(f"  {line}" for line in (*self.remarks, f"files: {self.folder}"))]
        return "\n".join([printable(heading), *lines, ""])

    def stored(self) -> FuzzFinding:
        script = self.folder / SCRIPT
        return FuzzFinding(
            name=self.folder.name,
            cause=self.explanation,
            draws=tuple(self.drawn),
            remarks=(f"smallest case: {self.cause}", *map(without_paths, self.remarks)),
            rerun=self.result.rerun,
            script=script.read_text("utf-8") if script.exists() else "",
        )

    def is_like(self, other: "Finding") -> bool:
        """Whether the two have shrunk to the same case, but for how large their sizes are."""

        def essence(of: Finding) -> object:
            axes = len(of.smallest.case.data.shape)
            return symptom(of.result), of.result.mode, of.takes, axes, of.smallest.sizes.keys()

        return essence(self) == essence(other)

    def fits(self, drawn: Draw, result: CaseResult) -> bool:
        """Whether it could be the cause of this result too."""
        if symptom(result) != symptom(self.result) or not (
            self.in_any_mode or result.mode == self.result.mode
        ):
            return False
        if result.status == "fail":
            least, found = (
                (len(x.case.data.shape), max(x.sizes.values(), default=1)) for x in (self.smallest, drawn)
            )
            return all(map(operator.le, least, found)) and self.takes <= needs(drawn.case)
        return not self.is_shrunk or self.takes <= needs(drawn.case)
