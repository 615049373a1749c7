"""Lazy casts: the right one, which rounds to nearest even, and the one that truncates."""

import sys
from functools import partial

import numpy as np

from conformance.tensors.digests import Entry, identical
from conformance.tensors.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT32, Dtype, bits
from conformance.tensors.tensor import Array, LazyTensor
from conformance.tensors.views import elementwise

_ROW = 1024  # elements, of which one row in 64 has a tie


def cast(tensor: LazyTensor, dtype: Dtype) -> LazyTensor:
    return tensor if tensor.dtype == dtype else elementwise(tensor, dtype, partial(_round, dtype=dtype))


def cast_as_in(tensor: LazyTensor, result: Entry) -> LazyTensor:
    """From float64, PyTorch rounds to float32 first and NumPy does not. Both are right."""
    if tensor.dtype == np.float64 and result.dtype.itemsize < 4:
        in_two_steps = cast(cast(tensor, FLOAT32), result.dtype)
        if identical(in_two_steps, result):
            return in_two_steps
    return cast(tensor, result.dtype)


def through(values: Array, dtype: Dtype) -> Array:
    """Rounded to the dtype, and in their own again."""
    if values.dtype == np.float64 and dtype.itemsize < 4:  # as from arithmetic in float32
        return _round(values.astype(FLOAT32), dtype).astype(np.float64)
    return values if values.dtype == dtype else _round(values, dtype).astype(values.dtype)


def holds_integers(tensor: LazyTensor, dtype: Dtype) -> bool:
    """Whether the cast keeps every value of a tensor of integers."""

    def survives(values: Array) -> bool:
        result = _round(values, dtype).real
        return bool(((result.astype(values.dtype) == values) & ((result < 0) == (values < 0))).all())

    return tensor.dtype == dtype or all(map(survives, tensor.chunks()))


def truncate(tensor: LazyTensor, dtype: Dtype) -> LazyTensor:
    return elementwise(tensor, dtype, partial(_round_toward_zero, dtype=dtype))


def _round(values: Array, dtype: Dtype) -> Array:
    if not np.can_cast(values.dtype, dtype, "unsafe"):  # ml_dtypes lacks some pairs of its own types
        values = values.astype(FLOAT32)
    is_usual = (values.dtype, dtype, values.ndim, sys.byteorder) == (FLOAT32, BFLOAT16, 1, "little")
    if is_usual and values.size and not values.size % _ROW and not np.isnan(values.max()):
        return _round_to_bfloat16(values)
    if dtype == FLOAT8_E4M3:  # it has no infinity: PyTorch saturates, where ml_dtypes gives NaN
        values = np.clip(values if values.dtype == np.float64 else values.astype(FLOAT32), -448, 448)
    return values.astype(dtype)


def _round_to_bfloat16(values: Array) -> Array:
    """The usual cast of a sync, in three passes of vector operations. Not for NaN."""
    raised = np.empty(values.size + 1, np.uint32)
    np.add(bits(values), 0x8000, out=raised[:-1])
    upper_halves = np.ndarray(values.size, np.uint32, raised, offset=2)  # read two bytes on, with no shift
    rounded = upper_halves.astype(np.uint16).view(BFLOAT16)
    # Every tie has gone up, and has left its lower half zero. Rows that may have one are cast again.
    tied = np.flatnonzero(raised[:-1].view(np.uint16).reshape(-1, 2 * _ROW).min(axis=1) == 0)
    rounded.reshape(-1, _ROW)[tied] = values.reshape(-1, _ROW)[tied].astype(BFLOAT16)
    return rounded


def _round_toward_zero(values: Array, dtype: Dtype) -> Array:
    nearest = _round(values, dtype)
    overshot = np.abs(nearest.astype(np.float64)) > np.abs(values.astype(np.float64))
    # Floats are a sign and a magnitude, so one less in the bits is one step toward zero.
    return np.where(overshot, bits(nearest) - 1, bits(nearest)).view(dtype)
