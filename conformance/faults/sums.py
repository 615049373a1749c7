"""Long sums that are kept in bfloat16, where a term below 1/256 of the total adds nothing."""

from typing import Any

import ml_dtypes
import numpy as np

from conformance.faults.fault import Fault
from conformance.oracle import dense, ops, spatial
from conformance.oracle.arithmetic import Value
from conformance.oracle.tensor import Tensor, aligned
from conformance.spec import Array


def _loss(x: Tensor, terms: Value, places: Array, count: int) -> Value:
    """What is lost when each of (member, term, ...) is added to its place, of (member, count, ...).

    A compiler sums in blocks of its own choice, so it loses anything up to what one running sum does.
    """

    def summed(dtype: Any) -> Array:
        totals = np.zeros((len(terms), count, *terms.shape[2:]), dtype)
        np.add.at(totals, (slice(None), places), terms.astype(dtype))
        return totals.astype(terms.dtype)

    most = summed(terms.dtype) - summed(ml_dtypes.bfloat16)
    return x.arithmetic.off_by(most / 2, abs(most) / 8)


def _add_bias(x: Tensor, bias: Tensor) -> Tensor:
    y = ops.add_bias.original(x, bias)
    _, bias = aligned(x, bias)
    axes = [axis for axis, length in enumerate(bias.shape, start=1) if length == 1]

    def lost(g: Value) -> Value:
        terms = np.moveaxis(g, axes, range(1, len(axes) + 1)).reshape(len(g), -1, bias.size)
        return -_loss(x, terms, np.zeros(terms.shape[1], int), 1).reshape(len(g), *bias.shape)

    return y.derive(y.value, (y, lambda g: g), (bias, lost))


def _lookup(table: Tensor, ids: Array) -> Tensor:
    def lost(g: Value) -> Value:
        return -_loss(table, g.reshape(len(g), ids.size, table.shape[1]), ids.ravel(), table.shape[0])

    rows = dense.lookup.original(table, ids)
    return rows.derive(rows.value, (rows, lambda g: g), (table, lost))


def _window_mean(x: Tensor, table: Array, sizes: Array) -> Tensor:
    y = spatial.window_mean.original(x, table, sizes)
    cells = ops.gather(x.reshape(*x.shape[:2], -1), table).value
    lost = _loss(x, np.moveaxis(cells, -2, 1), np.zeros(len(table), int), 1)
    return y - y.derive(np.moveaxis(lost, 1, -2)) / sizes


FAULTS = {
    "sums-stall-in-bf16": Fault(
        "the gradients of biases and embeddings, and the windows of average pooling, are summed in bfloat16",
        {ops.add_bias: _add_bias, dense.lookup: _lookup, spatial.window_mean: _window_mean},
        rounding_only=True,
    ),
}
