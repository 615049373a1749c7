"""The modes that run under jit.trace: the first call records the step, later calls run a compiled graph."""

import re
from collections import Counter
from typing import Any, cast

from megengine import jit

from conformance.spec import Case

from .strategy import Function, Strategy

# The settings that recompute the most, since the cases are far too small to fill any memory.
_RECOMPUTING: dict[str, dict[str, Any]] = {
    "sublinear": {"sublinear_memory_config": jit.SublinearMemoryConfig(num_worker=1)},
    "dtr": {"dtr_config": jit.DTRConfig(eviction_threshold=1, evictee_minimum_size=0)},
}
_DUPLICATE = re.compile(r":dup\d+$")  # how both name an operator that they run a second time


class Traced(Strategy):
    def __init__(self, case: Case, mode: str) -> None:
        self._mode = mode
        self._calls: Counter[jit.trace] = Counter()
        before_resume = case.resume.after_step if case.resume else 0  # a resumed trainer records anew
        self._steps_left = max(before_resume, case.steps - before_resume)

    def compile(self, function: Function) -> Function:
        options = _RECOMPUTING.get(self._mode, {})
        trace = jit.trace(function, symbolic=self._mode != "trace", profiling=True, **options)

        def counted(*arguments: Any) -> Any:
            self._calls[trace] += 1
            return trace(*arguments)

        return cast(Function, counted)

    def evidence(self) -> tuple[bool, str]:
        self._steps_left -= 1
        replayed = [trace for trace, calls in self._calls.items() if calls > 1]
        if not replayed:
            return (True, "") if self._steps_left else (False, "the step was recorded, but never replayed")
        operators = [name for trace in replayed for name in _compiled_operators(trace)]
        if not operators:
            return False, "no compiled graph ran"
        ran = f"compiled graphs of {len(operators)} operators ran"
        if self._mode not in _RECOMPUTING:
            return True, ran
        recomputed = sum(bool(_DUPLICATE.search(name)) for name in operators)
        return recomputed > 0, f"{ran}; {recomputed or 'none'} of them were added to recompute values"


def _compiled_operators(trace: jit.trace) -> list[str]:
    if not trace._trace.compiled():
        return []
    return [operator["name"] for operator in trace.get_profile()["graph_exec"]["operator"].values()]
