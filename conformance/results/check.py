"""The result of a check of a user's own model, and its text."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from conformance.results.finding import STAGES, Finding, Status, grouped
from conformance.results.result import Result

Check = Literal["step", "changed", "synced", "replicas", "resume", "compare"]
Strength = Literal["float64 pair", "float64 reference", "plain"]

_MOST_LISTED = 12


class LayerScores(Struct, frozen=True):
    """The worst finding of each stage in one layer. One that is wrong may have no score."""

    name: str
    stages: dict[str, Finding]


class CheckResult(Result, Struct, frozen=True, kw_only=True):
    """What `compare` and the `verify_` functions return. True only if it is ok.

    Attributes:
        status: `pass`, `fail` or `inconclusive`.
        stage: Of `verify_step` and `compare`: the first that fails, or else the first in doubt.
        diagnosis: The causes that fit what is wrong.
        strength: Of `compare`: which sides have a float64 run.
        layer: Of `compare`: the first that diverges, where activations were recorded.
        layers: Of `verify_step` and `compare`: the scores of each layer.
        in_running_order: Whether `layers` are in the order in which they ran, or as the model lists them.
        advice: What would settle an inconclusive result.
        untested: What a pass says nothing about.
        notes: What was assumed or left out on the way.
        rows: A finding for each tensor.
    """

    format: int = 1
    check: Check
    status: Status
    stage: str | None = None
    diagnosis: tuple[str, ...] = ()
    strength: Strength | None = None
    layer: str | None = None
    layers: tuple[LayerScores, ...] = ()
    in_running_order: bool = False
    advice: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    rows: tuple[Finding, ...]

    def _lines(self) -> Iterator[str]:
        yield from _by_stage(self) if self.check in ("step", "compare") else _by_group(self)
        yield from (f"next: {line}" for line in self.advice)
        yield from (f"not tested: {line}" for line in self.untested)
        yield from (f"note: {line}" for line in self.notes)

    def __bool__(self) -> bool:
        """So that a bare `assert verify_changed(...)` can fail."""
        return self.ok

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<{next(self._lines())}>"


def _by_stage(result: CheckResult) -> Iterator[str]:
    stage = f": stage {result.stage}" if result.stage else ""
    strength = f" ({result.strength})" if result.strength else ""
    yield f"{result.status.upper()}  {result.check}{strength}{stage}"
    yield from (f"fits: {cause}" for cause in result.diagnosis)
    if result.layer:
        yield f"first layer that diverges: {result.layer}"
    checks = grouped(row for row in result.rows if row.group)
    if passed := [name for name, rows in checks.items() if all(row.ok for row in rows)]:
        yield f"right: {', '.join(passed)}"
    parts = checks or {stage: [row for row in result.rows if row.stage == stage] for stage in STAGES}
    for name, rows in parts.items():
        if name not in passed and (counts := Counter(row.state for row in rows)):
            yield f"[{name}] " + ", ".join(f"{state} {count:,}" for state, count in sorted(counts.items()))
    wrong = [row for row in result.rows if row.stage == result.stage and not row.ok]
    wrong.sort(key=lambda row: (row.state != "differs", row.step or 0, -(row.gap or row.score or 0)))
    yield from _at_most([f"{row.tensor}{_when(row)}: {row.message}" for row in wrong], "findings")


def _by_group(result: CheckResult) -> Iterator[str]:
    yield f"{result.status.upper()}  {result.check}: {_tally(result.rows)}"
    yield from result.diagnosis
    groups = grouped(result.rows)
    if list(groups) != [""]:
        # With a hundred shards, the ones in trouble come first.
        ranked = sorted(groups.items(), key=lambda group: all(row.ok for row in group[1]))
        yield from _at_most([f"[{name or 'other'}] {_tally(rows)}" for name, rows in ranked], "groups")
    yield from _at_most([_describe(row) for row in result.rows if not row.ok], "findings")


def _tally(rows: Iterable[Finding]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(x.state for x in rows).most_common())


def _describe(row: Finding) -> str:
    details = "; ".join(filter(None, (row.cause, row.message)))
    return f"{row.tensor}: {row.state}{_when(row)}" + (f" ({details})" if details else "")


def _when(row: Finding) -> str:
    return f" at step {row.step}" if row.step else ""


def _at_most(lines: list[str], what: str) -> list[str]:
    if (hidden := len(lines) - _MOST_LISTED) <= 0:
        return lines
    return [*lines[:_MOST_LISTED], f"... and {hidden:,} more {what}, all in the JSON"]
