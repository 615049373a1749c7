"""A diff in words: results that changed for the same reason are told together."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from textwrap import wrap

from conformance.errors import printable
from conformance.faults import FAULTS
from conformance.report.changes import (
    REGRESSIONS,
    Change,
    Kind,
    RunDiff,
    diff_status,
    doubts,
    further_off,
    names_of,
    reasons,
    scores,
    stages_off,
)
from conformance.report.parity import brief, distances
from conformance.report.view import Column
from conformance.results.case import WRONG, CaseResult
from conformance.results.finding import LIMIT
from conformance.results.text import counted, some

_HEADINGS: dict[Kind, str] = {
    "broke": "BROKE",
    "worse": "WORSE",
    "lost": "NO LONGER CHECKED",
    "not rerun": "NOT RUN AGAIN",
    "fixed": "Fixed",
    "changed": "Changed",
    "still wrong": "Still wrong",
    "dropped": "Only in OLD",
    "added": "Only in NEW",
    "drifted": "Drifted",
    "same": "Same",
}
_MOST_NAMED, _MOST_DRIFTS = 15, 10
_WIDTH = 100


def describe(diffs: Sequence[RunDiff]) -> str:
    lines = [line for diff in diffs for line in _about(diff)]
    return "\n".join(map(printable, [*lines, _verdict(diffs)])) + "\n"


def _verdict(diffs: Sequence[RunDiff]) -> str:
    counts = Counter(change.kind for diff in diffs for change in diff.changes)
    verdicts = {
        0: "No regression",
        1: counted(sum(counts[kind] for kind in REGRESSIONS), "regression").upper(),
        3: f"INCONCLUSIVE, as {' and '.join(doubts(diffs))}",
    }
    tally = ", ".join(
        f"{counts[kind]} {heading.lower()}" for kind, heading in _HEADINGS.items() if counts[kind]
    )
    return f"{verdicts[diff_status(diffs)]}: {tally or 'no results'}"


def _about(diff: RunDiff) -> Iterator[str]:
    yield ": ".join(filter(None, [diff.title, ", ".join(diff.versions)]))
    yield f"  OLD: {_side(diff.old)}"
    yield f"  NEW: {_side(diff.new)}"
    yield from (f"  WARNING: {warning}" for warning in diff.warnings)
    yield ""
    for kind, heading in _HEADINGS.items():
        if kind != "same" and (changes := [change for change in diff.changes if change.kind == kind]):
            yield f"{heading} ({len(changes)})"
            yield from _drifts(changes) if kind == "drifted" else _grouped(changes)
            yield ""


def _side(column: Column | None) -> str:
    if column is None:
        return "NO SUCH RUN"
    return "; ".join([column.about] * bool(column.results) + [label.text for label in column.labels])


def _grouped(changes: Sequence[Change]) -> Iterator[str]:
    groups: dict[tuple[str, ...], list[Change]] = defaultdict(list)
    for change in changes:
        groups[_causes(change)].append(change)
    for said, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        first = group[0]
        moves = Counter(f"{_status(change.old)} -> {_status(change.new)}" for change in group)
        yield "  " + ", ".join(f"{move} ({count})" for move, count in moves.items())
        yield from (f"    {line}" for line in said)
        most = len(group) if first.kind == "broke" else _MOST_NAMED
        names = some((_name(change.result) for change in group), most)
        yield from wrap(
            names, _WIDTH, initial_indent="    in: ", subsequent_indent=" " * 8, break_on_hyphens=False
        )
        if first.kind in ("broke", "worse"):
            gained = further_off(first.old, first.result) if first.old and first.kind == "worse" else ()
            for worst in (gained or first.result.failures)[:1]:
                yield f"    first: {first.result.case}, stage {worst.stage}, {worst.tensor}: {worst.message}"
            yield f"    rerun: {first.result.rerun}"


def _causes(change: Change) -> tuple[str, ...]:
    """Only what differs, so that cases with other declarations besides still fall into one group."""
    was, now = reasons(change.old), reasons(change.new)
    if change.kind == "not rerun":
        return ()
    if change.kind == "still wrong":
        return tuple(f"cause: {reason}" for reason in now)
    if not (change.old and change.new):
        return tuple(f"cause: {reason}" for reason in was + now if change.result.status in WRONG)
    gone = [f"was: {reason}" for reason in was if reason not in now and change.kind != "lost"]
    come = [f"now: {reason}" for reason in now if reason not in was]
    if change.kind == "fixed":
        come.append(f"now: {_instead(set(was) - set(now))}")
    if change.kind in ("changed", "worse") and (stages := stages_off(change.new)) != stages_off(change.old):
        come.append(
            f"stages off: {', '.join(stages_off(change.old)) or 'none'} -> {', '.join(stages) or 'none'}"
        )
    return (*gone, *come) or tuple(f"cause: {reason}" for reason in now)


def _instead(gone: set[str]) -> str:
    """What holds once these causes are gone: the formulas that their faults stood in for."""
    faults = filter(None, map(FAULTS.get, names_of(gone)))
    formulas = sorted({formula.original.__name__ for fault in faults for formula in fault.formulas})
    return "the standard formula instead" + (f" ({', '.join(formulas)})" if formulas else "")


def _status(result: CaseResult | None) -> str:
    return result.status if result else "absent"


def _name(result: CaseResult) -> str:
    return f"{result.case}[{result.mode}{f',seed={result.seed}' if result.seed else ''}]"


def _drifts(changes: Sequence[Change]) -> Iterator[str]:
    """The largest moves of a score. Below its three digits, the first step's distance still shows one."""
    told = []
    for change in changes:
        assert change.old
        moves = sorted(scores(change.old, change.result), key=lambda move: -abs(move[2] - move[1]))
        said = [
            f"{stage} score {was:g} -> {now:g} of {LIMIT:g}" for stage, was, now in moves[:1] if was != now
        ]
        apart = distances(change.old, change.result)
        said += [f"{quantity} {brief(value)} apart" for quantity, value in apart.items() if value]
        size = max((abs(now - was) for _, was, now in moves), default=0)
        told.append((size, f"  {_name(change.result)}: {', '.join(said)}"))
    yield from (line for _, line in sorted(told, key=lambda one: -one[0])[:_MOST_DRIFTS])
    if len(told) > _MOST_DRIFTS:
        yield f"  and {len(told) - _MOST_DRIFTS} more, whose scores moved no further"
