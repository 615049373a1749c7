"""Lazy casts: the right one, which rounds to nearest even, and the one that truncates."""

import math
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np

from conformance.tensors.digests import Entry, identical
from conformance.tensors.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT32, Dtype, bits
from conformance.tensors.tensor import Array, LazyTensor
from conformance.tensors.views import elementwise


@dataclass(frozen=True, eq=False, kw_only=True)
class ToBfloat16(LazyTensor):
    """The usual cast of a sync, from float32. It is quicker to confirm than to make."""

    source: LazyTensor

    def surely_gives(self, result: Array, start: int, stop: int) -> bool:
        """Whether the span is this, and is finite. No says nothing."""
        values = self.source.read(start, stop)
        if sys.byteorder != "little" or values.size % 4 or not math.isfinite(np.vdot(values, values)):
            return False
        raised = np.empty(values.size + 1, np.uint32)
        np.add(bits(values), 0x8000, out=raised[:-1])
        upper_halves = np.ndarray(values.size, np.uint32, raised, offset=2).astype(np.uint16)  # with no shift
        # Four at a time. Ties have all gone up, so what differs is rounded again with care.
        fours = result.view(np.uint64)
        again = np.flatnonzero(upper_halves.view(np.uint64) != fours)
        return bool(
            (values.reshape(-1, 4)[again].astype(BFLOAT16).view(np.uint64)[:, 0] == fours[again]).all()
        )


def cast(tensor: LazyTensor, dtype: Dtype) -> LazyTensor:
    if tensor.dtype == dtype:
        return tensor
    result = elementwise(tensor, dtype, partial(_round, dtype=dtype))
    return (
        ToBfloat16(**vars(result), source=tensor) if (tensor.dtype, dtype) == (FLOAT32, BFLOAT16) else result
    )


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
    if dtype == FLOAT8_E4M3:  # it has no infinity: PyTorch saturates, where ml_dtypes gives NaN
        values = np.clip(values if values.dtype == np.float64 else values.astype(FLOAT32), -448, 448)
    return values.astype(dtype)


def _round_toward_zero(values: Array, dtype: Dtype) -> Array:
    nearest = _round(values, dtype)
    overshot = np.abs(nearest.astype(np.float64)) > np.abs(values.astype(np.float64))
    # Floats are a sign and a magnitude, so one less in the bits is one step toward zero.
    return np.where(overshot, bits(nearest) - 1, bits(nearest)).view(dtype)
