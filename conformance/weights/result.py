"""What a weight check returns."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from conformance.errors import printable
from conformance.spec.finding import Finding, Status

State = Literal[
    "changed",
    "unchanged",
    "all zero",
    "new",
    "ok",
    "stale",
    "partly stale",
    "wrong",
    "no evidence",
    "unexpected",
    "ignored",
    "restored",
    "lost",
    "overwritten",
    "same",
    "diverged",
    "missing",
    "reshaped",
    "non-finite",
]
_MOST_LISTED = 12


class Row(Finding, frozen=True, kw_only=True, omit_defaults=True):
    state: State
    group: str = ""  # changed: the tensor's role; synced: its shard; resume: its part of the run
    cause: str = ""
    share: float | None = None  # of the elements that differ; of the blocks, for a digest
    largest: float | None = None  # absolute change
    mean: float | None = None  # absolute change, over all elements


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    """What the checks of a user's own model have in common."""

    format: int = 1
    status: Status
    diagnosis: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    def assert_ok(self) -> None:
        """Raises unless the check passed: no evidence is not a pass."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(self.summary())

    def summary(self) -> str:
        return "\n  ".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        raise NotImplementedError

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def __bool__(self) -> bool:
        """So that a bare `assert verify_changed(...)` can fail."""
        return self.ok

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<{next(self._lines())}>"


class Verification(Outcome, frozen=True, kw_only=True):
    check: Literal["changed", "synced", "resume"]
    rows: tuple[Row, ...]

    def _lines(self) -> Iterator[str]:
        return _summary_lines(self)


def status_of(rows: Iterable[Row], *, evidence: bool) -> Status:
    if not all(row.ok for row in rows):
        return "fail"
    return "pass" if evidence else "inconclusive"


def grouped(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    return groups


def _summary_lines(result: Verification) -> Iterator[str]:
    yield f"{result.status.upper()}  {result.check}: {_tally(result.rows)}"
    yield from result.diagnosis
    groups = grouped(result.rows)
    if list(groups) != [""]:
        # With a hundred shards, the ones in trouble come first.
        ranked = sorted(groups.items(), key=lambda group: all(row.ok for row in group[1]))
        yield from at_most([f"[{name or 'other'}] {_tally(rows)}" for name, rows in ranked], "groups")
    yield from at_most([_describe(row) for row in result.rows if not row.ok], "findings")
    yield from (f"note: {note}" for note in result.notes)


def _tally(rows: Iterable[Row]) -> str:
    counts = Counter(row.state for row in rows)
    return ", ".join(f"{count:,} {state}" for state, count in counts.most_common())


def _describe(row: Row) -> str:
    when = f" at step {row.step}" if row.stage == "step" else ""
    details = "; ".join(filter(None, (row.cause, row.message)))
    return f"{row.tensor}: {row.state}{when}" + (f" ({details})" if details else "")


def at_most(lines: list[str], what: str) -> list[str]:
    hidden = len(lines) - _MOST_LISTED
    return (
        lines if hidden <= 0 else [*lines[:_MOST_LISTED], f"... and {hidden:,} more {what}, all in the JSON"]
    )
