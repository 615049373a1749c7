"""What changed between two sets of runs, result by result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from conformance.errors import InputError
from conformance.report.parity import distances
from conformance.report.view import STATUSES, Column, Report
from conformance.results.case import MOST_FAILURES, WRONG, CaseResult, Task, causes
from conformance.results.finding import LIMIT, Finding
from conformance.results.run import start_of

Kind = Literal[
    "broke", "worse", "lost", "not rerun",
    "fixed", "changed", "dropped", "added", "still wrong", "drifted", "same",
]  # fmt: skip
REGRESSIONS: tuple[Kind, ...] = ("broke", "worse", "lost")

_ACCEPTED = ("pass", "convention", "known")  # from best to worst


@dataclass(frozen=True)
class Change:
    """One case, mode and seed. A side is None where its run has no such result."""

    kind: Kind
    old: CaseResult | None
    new: CaseResult | None

    @property
    def result(self) -> CaseResult:
        either = self.new or self.old
        assert either
        return either


@dataclass(frozen=True)
class RunDiff:
    """One backend and device. A side is None where its folder has no such run."""

    title: str
    old: Column | None
    new: Column | None
    changes: list[Change]

    @property
    def versions(self) -> list[str]:
        if not (self.old and self.new and self.old.results and self.new.results):
            return []
        old, new = (side.run.versions | {"hardware": side.run.hardware} for side in (self.old, self.new))
        differing = (name for name in old | new if old.get(name) != new.get(name))
        return [f"{name} {old.get(name) or 'absent'} -> {new.get(name) or 'absent'}" for name in differing]

    @property
    def warnings(self) -> Iterator[str]:
        if not (self.old and self.new and self.old.results and self.new.results):
            return
        if self.old.run.references != self.new.run.references:
            yield "OLD and NEW were judged against different references, so a case may itself have changed"
        if self.old.run == self.new.run:
            yield "OLD and NEW are the same run"
        elif self.reversed:
            yield "NEW started before OLD: is it stale, or are the folders the wrong way round?"

    @property
    def reversed(self) -> bool:
        old, new = (start_of(side.run) if side else None for side in (self.old, self.new))
        return bool(old and new and new < old)

    @property
    def doubts(self) -> Iterator[str]:
        """Why there may be a regression that these runs could not show."""
        if any(column and column.incomplete for column in (self.old, self.new)):
            yield "a run is incomplete"
        if any(change.kind == "not rerun" for change in self.changes):
            yield "NEW has results that are not new"
        if any(change.new and change.new.status == "inconclusive" for change in self.changes):
            yield "NEW has inconclusive results"
        same_code = self.old and self.new and self.old.run.code == self.new.run.code
        if self.reversed and same_code and not self.versions:
            yield "NEW is an earlier run of the same versions"


def compare_runs(old: Report, new: Report) -> list[RunDiff]:
    before, after = _by_backend(old, "OLD"), _by_backend(new, "NEW")
    if not before.keys() & after.keys():
        raise InputError(f"nothing to compare: OLD has {', '.join(before)}, and NEW has {', '.join(after)}")
    sides = ((title, before.get(title), after.get(title)) for title in before | after)
    return [RunDiff(title, was, now, list(_changes(was, now))) for title, was, now in sides]


def diff_status(diffs: Sequence[RunDiff]) -> int:
    """1 on a regression; 3 if there may be one that these runs could not show."""
    if any(change.kind in REGRESSIONS for diff in diffs for change in diff.changes):
        return 1
    return 3 if doubts(diffs) else 0


def doubts(diffs: Sequence[RunDiff]) -> list[str]:
    found = list(dict.fromkeys(doubt for diff in diffs for doubt in diff.doubts))
    shared = any(_judged(change.old) and _judged(change.new) for diff in diffs for change in diff.changes)
    return found or ["no case was judged on both sides"] * (not shared)


def _by_backend(report: Report, side: str) -> dict[str, Column]:
    if twins := [column.title for column in report.columns if column.has_twin]:
        raise InputError(
            f"{side} has several runs of one backend: {', '.join(twins)}; name a folder with one"
        )
    return {column.title: column for column in report.columns}


def _changes(old: Column | None, new: Column | None) -> Iterator[Change]:
    before, after = _by_case(old), _by_case(new)
    copied = old and new and (old.run, old.results) == (new.run, new.results)
    for key in before | after:
        was, now = before.get(key), after.get(key)
        stale = copied or (old and new and was and now and _was_kept(old, was, new, now))
        yield Change("not rerun" if stale else _kind(was, now), was, now)


def _was_kept(old: Column, was: CaseResult, new: Column, now: CaseResult) -> bool:
    """Whether both results are of one run, or NEW's says nothing of the versions that NEW is about."""
    if (was.kept_from or old.run.started) == (now.kept_from or new.run.started):
        return bool(was.kept_from or now.kept_from)
    return now.kept_from in new.outdated and now.status not in WRONG


def _by_case(column: Column | None) -> dict[Task, CaseResult]:
    """Of a result that is there twice, the worse."""
    found: dict[Task, CaseResult] = {}
    for result in column.results if column else ():
        key = result.task
        found[key] = max(found.get(key, result), result, key=lambda one: STATUSES.index(one.status))
    return found


def _judged(result: CaseResult | None) -> CaseResult | None:
    return result if result and result.status in (*_ACCEPTED, *WRONG) else None


def _kind(before: CaseResult | None, after: CaseResult | None) -> Kind:
    old, new = _judged(before), _judged(after)
    if new and new.status in WRONG:
        if not (old and old.status in WRONG):
            return "broke"
        if _is_worse(old, new):
            return "worse"
        same = reasons(old) == reasons(new) and stages_off(old) == stages_off(new)
        return "still wrong" if same else "changed"
    if old and new:
        return _between_judged(old, new)
    if old:
        return "dropped" if old.status in WRONG else "lost"
    if new or not before:
        return "added"
    if not after:
        return "dropped"
    return "same" if before.status == after.status else "changed"


def _is_worse(old: CaseResult, new: CaseResult) -> bool:
    """Whether a wrong result has a fault that it did not have."""
    if "error" in (old.status, new.status):
        return old.status == "fail"
    if names_of(new.conventions + new.known_bugs) - names_of(old.conventions + old.known_bugs):
        return True
    if old.diagnosis:  # it accounted for all that was wrong, and no longer does
        return not names_of(old.diagnosis) & names_of(new.diagnosis)
    return bool(set(stages_off(new)) - set(stages_off(old)) or further_off(old, new))


def further_off(old: CaseResult, new: CaseResult) -> list[Finding]:
    """The failures that are new or larger, by more than both runs' rounding and a score's three digits."""

    def by_place(result: CaseResult) -> dict[object, Finding]:
        found = (*result.stages.values(), *result.failures)
        return {(f.stage, f.tensor, f.step, f.rank): f for f in found if not f.ok}

    before = by_place(old)

    def grew(place: object, now: Finding) -> bool:
        was = before.get(place)
        if was is None and len(old.failures) >= MOST_FAILURES:  # it may have been past the end of the list
            was = old.stages.get(now.stage)
        if now.score is None:
            return was is None
        return now.score > 1.01 * ((was.score or now.score) if was else LIMIT) + 2 * LIMIT

    return [now for place, now in by_place(new).items() if grew(place, now)]


def _between_judged(old: CaseResult, new: CaseResult) -> Kind:
    """Needing a declaration that it did not need means that the numbers left the standard formula."""
    if old.status in WRONG:
        return "changed" if new.status == "known" else "fixed"  # a bug that is now declared is still there
    was, now = names_of(reasons(old)), names_of(reasons(new))
    if _ACCEPTED.index(new.status) > _ACCEPTED.index(old.status) or now - was:
        return "broke"
    if new.status != old.status or was - now:
        return "fixed"
    moved = any(before != after for _, before, after in scores(old, new)) or any(distances(old, new).values())
    return "drifted" if moved else "same"


def reasons(result: CaseResult | None) -> tuple[str, ...]:
    """Why it is no plain pass."""
    if result is None:
        return ()
    if result.status in WRONG:
        return (*causes(result), *(f"adapter: {problem}" for problem in result.contract))
    return (*result.known_bugs, *result.conventions) or tuple(result.message.splitlines()[:1])


def stages_off(result: CaseResult) -> list[str]:
    return [stage for stage, worst in result.stages.items() if not worst.ok]


def names_of(declarations: Iterable[str]) -> set[str]:
    """Without their summaries, which a release may reword."""
    return {declaration.partition(":")[0] for declaration in declarations}


def scores(old: CaseResult, new: CaseResult) -> list[tuple[str, float, float]]:
    """Each stage that holds on both sides, with its score on each."""
    shared = ((stage, old.stages[stage], worst) for stage, worst in new.stages.items() if stage in old.stages)
    return [(stage, was.score or 0, now.score or 0) for stage, was, now in shared if was.ok and now.ok]
