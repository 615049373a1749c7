"""Long sums that are kept in 16 bits, where a term far below the total adds nothing."""

from functools import partial

import numpy as np

from conformance.faults.fault import Fault
from conformance.oracle import ops, spatial
from conformance.oracle.arithmetic import Arithmetic, Value
from conformance.oracle.tensor import Tensor, aligned
from conformance.spec import Array, numpy_dtype


def _error(dtype: str, arithmetic: Arithmetic, terms: Value, axis: int) -> Value:
    """A compiler sums in blocks of its own choice, so it loses anything up to what one running sum does."""
    running = np.add.accumulate(terms.astype(numpy_dtype(dtype)), axis).take([-1], axis)
    most = running.astype(terms.dtype) - terms.sum(axis, keepdims=True)
    return arithmetic.off_by(most / 2, abs(most) / 8)


def _add_bias(dtype: str, x: Tensor, bias: Tensor) -> Tensor:
    y = ops.add_bias.original(x, bias)
    _, bias = aligned(x, bias)
    axes = [axis for axis, length in enumerate(bias.shape, start=1) if length == 1]

    def error(g: Value) -> Value:
        terms = np.moveaxis(g, axes, range(1, len(axes) + 1)).reshape(len(g), -1, bias.size)
        return _error(dtype, x.arithmetic, terms, 1).reshape(len(g), *bias.shape)

    return y.derive(y.value, (y, lambda g: g), (bias, error))


def _window_mean(dtype: str, x: Tensor, table: Array, sizes: Array) -> Tensor:
    y = spatial.window_mean.original(x, table, sizes)
    cells = ops.gather(x.reshape(*x.shape[:2], -1), table)
    return y + y.derive(_error(dtype, x.arithmetic, cells.value, -2)) / sizes


FAULTS = {
    f"sums-stall-in-{short}": Fault(
        f"a bias's gradient and the windows of average pooling are summed in {dtype}",
        {ops.add_bias: partial(_add_bias, dtype), spatial.window_mean: partial(_window_mean, dtype)},
        rounding_only=True,
    )
    for short, dtype in (("bf16", "bfloat16"), ("fp16", "float16"))
}
