"""Names the operations that make a case fail."""

from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from conformance.results.case import CaseResult
from conformance.runner.workers.replay import Replayed
from conformance.spec.record import Record


def with_wrong_kernels(
    result: CaseResult, replay: Callable[[frozenset[str]], Replayed | None], fails: Callable[[Record], bool]
) -> CaseResult:
    """`replay` runs the case again, with the given operations computed in float64 on the CPU.

    An operation that differs from its replay is only a suspect, since a right kernel may round more than the
    replay allows for. It is named if the case passes with the suspects replaced, and not without this one.
    """
    rerun = cache(replay)
    watched = rerun(frozenset())
    if not (watched and watched.wrong):
        return result

    def cures(operations: frozenset[str]) -> bool:
        mended = rerun(operations)
        return mended is not None and not fails(mended.record)

    worst = {each.cause: each for each in sorted(watched.wrong, key=lambda each: each.score or 0)}
    needed = frozenset(worst)
    if not cures(needed):
        return result
    for operation in sorted(worst, key=lambda each: worst[each].score or 0):
        if cures(needed - {operation}):
            needed -= {operation}
    names = sorted(needed)
    causes = [f"{name} is wrong: the case passes with that operation in float64 on the CPU" for name in names]
    calls = [f"{worst[name].tensor} against its replay: {worst[name].message}" for name in names]
    return replace(result, diagnosis=(*causes, *result.diagnosis), message="\n".join(calls))
