"""Long sums that are kept in bfloat16, where a term below 1/256 of the total adds nothing."""

import ml_dtypes
import numpy as np

from conformance.faults.fault import Fault
from conformance.oracle import ops, spatial
from conformance.oracle.arithmetic import Arithmetic, Value
from conformance.oracle.tensor import Tensor, aligned
from conformance.spec import Array


def _error(arithmetic: Arithmetic, terms: Value, axis: int) -> Value:
    """A compiler sums in blocks of its own choice, so it loses anything up to what one running sum does."""
    running = np.add.accumulate(terms.astype(ml_dtypes.bfloat16), axis).take([-1], axis)
    most = running.astype(terms.dtype) - terms.sum(axis, keepdims=True)
    return arithmetic.off_by(most / 2, abs(most) / 8)


def _add_bias(x: Tensor, bias: Tensor) -> Tensor:
    y = ops.add_bias.original(x, bias)
    _, bias = aligned(x, bias)
    axes = [axis for axis, length in enumerate(bias.shape, start=1) if length == 1]

    def error(g: Value) -> Value:
        terms = np.moveaxis(g, axes, range(1, len(axes) + 1)).reshape(len(g), -1, bias.size)
        return _error(x.arithmetic, terms, 1).reshape(len(g), *bias.shape)

    return y.derive(y.value, (y, lambda g: g), (bias, error))


def _window_mean(x: Tensor, table: Array, sizes: Array) -> Tensor:
    y = spatial.window_mean.original(x, table, sizes)
    cells = ops.gather(x.reshape(*x.shape[:2], -1), table)
    return y + y.derive(_error(x.arithmetic, cells.value, -2)) / sizes


FAULTS = {
    "sums-stall-in-bf16": Fault(
        "a bias's gradient and the windows of average pooling are summed in bfloat16",
        {ops.add_bias: _add_bias, spatial.window_mean: _window_mean},
        rounding_only=True,
    ),
}
