"""Whether a case can be judged at all, from the oracle alone."""

import ml_dtypes
import numpy as np

from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.record import Expectation, expect_each_step
from conformance.oracle.step import simulate
from conformance.spec import PRECISIONS, Case, numpy_dtype
from conformance.spec.inputs import Inputs


@np.errstate(all="ignore")
def why_unfit(case: Case, inputs: Inputs) -> str:
    """Empty for a case that can be judged."""
    largest = float(ml_dtypes.finfo(numpy_dtype(PRECISIONS[case.precision].output)).max)
    record = simulate(case, inputs, Arithmetic())
    for number, step in enumerate(expect_each_step(case, inputs, record)):
        if not number:
            continue
        scale = (inputs.state if number == 1 else record[0].steps[number - 2].state).counters.get(
            "loss_scale", 1
        )
        for each in step:
            size = np.abs(each.expected) * (scale if each.at.stage == "gradient" else 1)
            counts = np.isfinite(each.expected) if each.may_overflow else True
            if not each.at.tensor.startswith("counter/") and not np.all(size < largest / 4, where=counts):
                return "a right value overflows"
            if not np.all(np.isfinite(_sigma(each)), where=counts):
                return "rounding can make a value infinite"
        for kind in ("output", "grad/"):
            some = [each for each in step if each.at.tensor.startswith(kind) and not each.may_overflow]
            spread = sum(np.sum(np.square(_sigma(each))) for each in some)
            if spread > sum(np.sum(np.square(each.expected)) for each in some) > 0:
                return f"rounding drowns the {kind}"
    return ""


def _sigma(each: Expectation) -> np.ndarray:
    return np.asarray(each.spread)
