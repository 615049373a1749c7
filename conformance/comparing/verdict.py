"""What `compare` returns, and how the stages' reports add up to it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from conformance.spec.finding import Finding, Status
from conformance.weights.result import Outcome, at_most

STAGES = ("setup", "forward", "gradient", "buffers", "update")
RECORD_FINITE = "NaN and infinity are no evidence: record steps whose values are finite"
State = Literal["agrees", "doubtful", "differs"]  # doubtful: rounding, a kink or the records could explain it
Strength = Literal["float64 pair", "float64 reference", "plain"]


class Row(Finding, frozen=True, kw_only=True, omit_defaults=True):
    state: State
    gap: float | None = None  # relative L2 distance; the update stage has a score instead


def row(stage: str, tensor: str, state: State, message: str = "", step: int | None = None) -> Row:
    return Row(stage=stage, tensor=tensor, ok=state == "agrees", state=state, message=message, step=step)


def restated(found: Row, state: State, message: str = "") -> Row:
    return replace(found, state=state, ok=state == "agrees", message=message or found.message)


@dataclass
class Report:
    """What the stages write into."""

    rows: list[Row] = field(default_factory=list)
    causes: list[tuple[str, str]] = field(default_factory=list)  # by stage
    advice: list[tuple[str, str]] = field(default_factory=list)  # what to do about a doubt in a stage
    untested: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layer: str | None = None

    def has(self, state: State, *stages: str) -> bool:
        return any(each.state == state and each.stage in stages for each in self.rows)


class Verdict(Outcome, frozen=True, kw_only=True):
    stage: str | None  # the first that fails, or else the first in doubt
    strength: Strength
    layer: str | None = None  # the first that diverges, where activations were recorded
    advice: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()
    rows: tuple[Row, ...]

    def _lines(self) -> Iterator[str]:
        yield f"{self.status.upper()}  compare ({self.strength})" + (
            f": stage {self.stage}" if self.stage else ""
        )
        yield from (f"fits: {cause}" for cause in self.diagnosis)
        if self.layer:
            yield f"first layer that diverges: {self.layer}"
        for stage in STAGES:
            if counts := Counter(each.state for each in self.rows if each.stage == stage):
                yield f"[{stage}] " + ", ".join(
                    f"{state} {count:,}" for state, count in sorted(counts.items())
                )
        wrong = [each for each in self.rows if each.stage == self.stage and not each.ok]
        wrong.sort(key=lambda each: (each.state != "differs", each.step or 0, -(each.gap or each.score or 0)))
        yield from at_most([_describe(each) for each in wrong], "findings")
        yield from (f"next: {line}" for line in self.advice)
        yield from (f"not tested: {line}" for line in self.untested)
        yield from (f"note: {line}" for line in self.notes)


def conclude(report: Report, strength: Strength) -> Verdict:
    failed = next((stage for stage in STAGES if report.has("differs", stage)), None)
    stage = failed or next((stage for stage in STAGES if report.has("doubtful", stage)), None)
    status: Status = "fail" if failed else "inconclusive" if stage else "pass"
    doubted = [text for about, text in report.advice if not failed and report.has("doubtful", about)]
    return Verdict(
        status=status,
        stage=stage,
        strength=strength,
        diagnosis=tuple(dict.fromkeys(cause for about, cause in report.causes if about == stage)),
        layer=report.layer,
        advice=tuple(dict.fromkeys(doubted)),
        untested=tuple(dict.fromkeys(report.untested)),
        notes=tuple(dict.fromkeys(report.notes)),
        rows=tuple(report.rows),
    )


def _describe(found: Row) -> str:
    return f"{found.tensor}{f' at step {found.step}' if found.step else ''}: {found.message}"
