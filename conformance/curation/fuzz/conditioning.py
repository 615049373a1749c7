"""Whether a case is too ill-conditioned to judge, from the oracle's own run of it."""

from collections.abc import Iterator
from itertools import islice

import ml_dtypes
import numpy as np

from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.record import Expectation, expect_each_step
from conformance.oracle.step import simulate
from conformance.spec import PRECISIONS, Case, numpy_dtype
from conformance.spec.inputs import Inputs

_HEADROOM = 4  # for the values on the way to one that is judged


def why_unfit(case: Case, inputs: Inputs) -> str:
    """Empty for a case that can be judged."""
    (trace,) = record = simulate(case, inputs, Arithmetic())
    before = (inputs.state, *(step.state for step in trace.steps))
    with np.errstate(all="ignore"):
        for state, due in zip(before, islice(expect_each_step(case, inputs, record), 1, None), strict=False):
            for reason in _troubles(case, due, state.counters.get("loss_scale", 1)):
                return reason
    return ""


def _troubles(case: Case, due: list[Expectation], loss_scale: float) -> Iterator[str]:
    largest = float(ml_dtypes.finfo(numpy_dtype(PRECISIONS[case.precision].output)).max)
    squares = {"output": np.zeros(2), "grad": np.zeros(2)}  # of the values, and of their spread
    for each in due:
        kind = each.at.tensor.partition("/")[0]
        counted = np.isfinite(each.expected) | (not each.may_overflow)
        values, sigma = each.expected[counted], np.broadcast_to(each.spread, counted.shape)[counted]
        scale = loss_scale if each.at.stage == "gradient" else 1
        if kind != "counter" and not np.all(np.abs(values) * scale < largest / _HEADROOM):
            yield "a right value overflows"
        if not np.isfinite(sigma).all():
            yield "rounding can give a value that is not finite"
        if kind in squares:
            squares[kind] += np.vdot(values, values), np.vdot(sigma, sigma)
    for kind, (signal, noise) in squares.items():
        if noise > signal > 0:
            yield f"rounding drowns the {'output' if kind == 'output' else 'gradients'}"
