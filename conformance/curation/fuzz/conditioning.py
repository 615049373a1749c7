"""Whether a case is too ill-conditioned to judge, from the oracle's own run of it."""

from collections.abc import Iterator
from itertools import islice

import ml_dtypes
import numpy as np

from conformance.oracle.arithmetic import Arithmetic, Value
from conformance.oracle.expect.ensemble import roughly
from conformance.oracle.expect.record import Expectation, expect_each_step
from conformance.oracle.step import simulate, train_step
from conformance.spec import PRECISIONS, Case, StepResult, numpy_dtype
from conformance.spec.inputs import Inputs
from conformance.spec.needs import needs
from conformance.spec.wiring import ends_in_product

_HEADROOM = 2  # for a framework that scales a value only afterwards
_HEADROOM_WITH_DROPOUT = 16  # a framework's masks take it another way than the oracle's
_VISIBLE = 2.0**-14  # of a tensor's largest value: well below bf16's rounding, far above float32's
_OVERFLOW = "a right value overflows"


class _Watched(Arithmetic):
    """Notes the largest number of each tensor that a framework would have to store on the way."""

    def __init__(self, peaks: list[float], *, in_update: bool = False) -> None:
        super().__init__()
        self._peaks, self._in_update = peaks, in_update

    def rounded(self, value: Value, terms: int, narrowed_to: str | None = None) -> Value:
        self._peaks.append(np.abs(value).max(where=np.isfinite(value), initial=0))
        return value

    def intermediate(self, value: Value) -> Value:
        """An optimizer works tensor by tensor, in its weights' format."""
        return self.rounded(value, 0) if self._in_update and value.ndim > 1 else value

    def for_update(self) -> Arithmetic:
        return _Watched(self._peaks, in_update=True)


class _Autocast(Arithmetic):
    def matmul(self, a: Value, b: Value) -> Value:
        return (a @ b).astype(ml_dtypes.bfloat16).astype(np.float64)


def why_unfit(case: Case, inputs: Inputs) -> str:
    """Empty for a case that can be judged."""
    try:
        return _first_trouble(case, inputs)
    except Exception:  # a fault of the oracle's. The judge meets it too, and makes it this one case's error
        return ""


@np.errstate(all="ignore")
def _first_trouble(case: Case, inputs: Inputs) -> str:
    limits = ml_dtypes.finfo(numpy_dtype(PRECISIONS[case.precision].output))  # type: ignore[no-untyped-call]
    room = float(limits.max) / (_HEADROOM_WITH_DROPOUT if "dropout" in needs(case) else _HEADROOM)
    peaks: list[float] = []
    record = simulate(case, inputs, _Watched(peaks))
    peaks += [np.abs(step.result.output).max() ** 2 for step in record[0].steps]  # most losses square it
    if max(peaks) > room:
        return _OVERFLOW
    if _hides_autocast(case, inputs, record[0].steps[0].result):
        return "nothing would show that autocast is on"
    steps = islice(expect_each_step(case, inputs, record), 1, None)  # the first is the setup
    return next((reason for due in steps for reason in _troubles(due, room)), "")


def _hides_autocast(case: Case, inputs: Inputs, exact: StepResult) -> bool:
    """Where the output's dtype does not tell, the products' rounding has to reach a value."""
    if not case.precision.endswith("autocast") or ends_in_product(case.model):
        return False
    narrow = train_step(case, [inputs.state], inputs.batches[0], _Autocast())[0].result
    pairs = zip((exact.output, *exact.grads.values()), (narrow.output, *narrow.grads.values()), strict=True)
    return not any(np.abs(a - b).max() > _VISIBLE * np.abs(a).max() for a, b in pairs)


def _troubles(due: list[Expectation], room: float) -> Iterator[str]:
    squares = {"output": np.zeros(2), "grad": np.zeros(2)}  # of the values, and of their spread
    for each in due:
        kind = each.at.tensor.partition("/")[0]
        counted = np.isfinite(each.expected) | (not each.may_overflow)
        values, sigma = each.expected[counted], np.broadcast_to(roughly(each.spread), counted.shape)[counted]
        if kind != "counter" and not np.all(np.abs(values) < room):
            yield _OVERFLOW
        if not np.isfinite(sigma).all():
            yield "rounding can give a value that is not finite"
        if kind in squares:
            squares[kind] += np.vdot(values, values), np.vdot(sigma, sigma)
    for kind, (signal, noise) in squares.items():
        if noise > signal > 0:
            yield f"rounding drowns the {'output' if kind == 'output' else 'gradients'}"
