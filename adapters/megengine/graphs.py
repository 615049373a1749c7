"""The modes that run under jit.trace: the first call records the step, later calls run a compiled graph."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import megengine.functional as F
import numpy as np
from megengine import Tensor, jit
from megengine.autodiff import GradManager

from conformance.adapter import Unsupported
from conformance.spec import Case

from .strategy import Function, Strategy

# The settings that recompute the most, since the cases are far too small to fill any memory.
_RECOMPUTING: dict[str, dict[str, Any]] = {
    "sublinear": {"sublinear_memory_config": jit.SublinearMemoryConfig(num_worker=1)},
    "dtr": {"dtr_config": jit.DTRConfig(eviction_threshold=1, evictee_minimum_size=0)},
}
_DUPLICATE = re.compile(r":dup\d+$")  # how both name an operator that they run a second time


class Traced(Strategy):
    replays = True

    def __init__(self, case: Case, mode: str) -> None:
        self._mode = mode
        self._calls: Counter[jit.trace] = Counter()
        before_resume = case.resume.after_step if case.resume else 0  # a resumed trainer records anew
        if max(before_resume, case.steps - before_resume) < 2 and not case.scaler:
            raise Unsupported("a trace's first call only records, and no trainer here takes a second step")
        self._steps = 0

    def compile(self, function: Function) -> Function:
        trace = _traced(function, self._mode)

        def counted(*arguments: Any) -> Any:
            self._calls[trace] += 1
            return trace(*arguments)

        return cast(Function, counted)

    def evidence(self) -> tuple[bool, str]:
        self._steps += 1
        replayed = [trace for trace, calls in self._calls.items() if calls > 1]
        if not replayed:
            return (True, "") if self._steps == 1 else (False, "the step was recorded, but never replayed")
        operators = [name for trace in replayed for name in _compiled_operators(trace)]
        if not operators:
            return False, "no compiled graph ran"
        ran = f"compiled graphs of {len(operators)} operators ran"
        if self._mode not in _RECOMPUTING:
            return True, ran
        recomputed = sum(bool(_DUPLICATE.search(name)) for name in operators)
        if not recomputed and _planner_works(self._mode):
            raise Unsupported(f"the {self._mode} planner finds no memory to save in so small a graph")
        return recomputed > 0, f"{ran}; {recomputed or 'none'} of them were added to recompute values"


def _traced(function: Callable[..., Any], mode: str) -> jit.trace:
    return jit.trace(function, symbolic=mode != "trace", profiling=True, **_RECOMPUTING.get(mode, {}))


@cache
def _planner_works(mode: str) -> bool:
    """Whether it recomputes in a long chain. That tells a graph with nothing to save from an idle planner."""

    def chain(x: Tensor) -> Tensor:
        with GradManager().attach(x) as manager:
            y = x
            for _ in range(16):
                y = F.tanh(y @ x)
            manager.backward(y.sum())
        return x.grad

    trace = _traced(chain, mode)
    for _ in range(2):
        trace(Tensor(np.eye(32))).numpy()
    return any(map(_DUPLICATE.search, _compiled_operators(trace)))


def _compiled_operators(trace: jit.trace) -> list[str]:
    if not trace._trace.compiled():
        return []
    return [operator["name"] for operator in trace.get_profile()["graph_exec"]["operator"].values()]
