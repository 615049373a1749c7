"""Measures how one tensor moved, in a single pass over chunks that stay in the cache."""

import math
from dataclasses import dataclass

import numpy as np

from conformance.tensors.digests import Digest
from conformance.tensors.dtypes import BFLOAT16, FLOAT32, bits, is_integer
from conformance.tensors.tensor import STRIDE, Array, LazyTensor


@dataclass
class Movement:
    count: int  # of elements, or of blocks for digests
    moved: int = 0
    largest: float | None = None  # over the finite elements; unknown for digests
    total: float | None = None
    nans: int = 0  # afterwards
    infinities: int = 0
    had_nans: bool = False
    had_infinities: bool = False
    all_zero: bool = True


def measure(before: LazyTensor, after: LazyTensor) -> Movement:
    """The two have one shape and one dtype."""
    found = Movement(after.size)
    largest = total = 0.0
    is_real = not is_integer(after.dtype) and after.dtype.kind != "c"
    scratch = np.empty((2, min(STRIDE, after.size)), np.float64 if after.dtype.itemsize > 4 else np.float32)
    for old, new in zip(before.chunks(STRIDE), after.chunks(STRIDE), strict=True):
        found.all_zero = found.all_zero and new[0] == 0 and not new.any()
        step = _quick_step(old, new, scratch[:, : new.size]) if is_real else None
        moved, peak, amount = step or _careful_step(old, new, found)
        found.moved += moved
        largest, total = max(largest, peak), total + amount
    found.largest, found.total = largest, total
    return found


def measure_digests(before: Digest, after: Digest) -> Movement:
    return Movement(
        after.hashes.size,
        moved=int(np.count_nonzero(before.hashes.load() != after.hashes.load())),
        nans=after.nans,
        infinities=after.infinities,
        had_nans=bool(before.nans),
        had_infinities=bool(before.infinities),
        all_zero=after.all_zero,
    )


def together(parts: list[Movement]) -> Movement:
    """Of a tensor, from those of its parts."""
    largest = [part.largest for part in parts if part.largest is not None]
    return Movement(
        sum(part.count for part in parts),
        sum(part.moved for part in parts),
        max(largest, default=None),
        sum(part.total or 0 for part in parts) if largest else None,
        sum(part.nans for part in parts),
        sum(part.infinities for part in parts),
        any(part.had_nans for part in parts),
        any(part.had_infinities for part in parts),
        all(part.all_zero for part in parts),
    )


def _quick_step(old: Array, new: Array, scratch: Array) -> tuple[int, float, float] | None:
    """Reads everything off the difference: it is zero only for equal floats, finite only for finite ones."""
    change = np.subtract(_widened(new, scratch[0]), _widened(old, scratch[1]), out=scratch[0])
    magnitude = bits(change)  # NumPy's integer loops are the faster, and magnitudes sort as their bits do
    magnitude &= (1 << 8 * change.itemsize - 1) - 1
    amount = float(np.einsum("i->", change))  # twice as fast as sum()
    if not math.isfinite(amount):
        return None
    if amount == 0:
        return 0, 0.0, 0.0
    moved = change.size if magnitude.min() else change.size - int(np.count_nonzero(change == 0))
    return moved, float(magnitude.max().view(change.dtype)), amount


def _careful_step(old: Array, new: Array, found: Movement) -> tuple[int, float, float]:
    moved = old != new
    wide = np.complex128 if new.dtype.kind == "c" else np.float64
    old, new = old.astype(wide), new.astype(wide)
    found.nans += int(np.count_nonzero(np.isnan(new)))
    found.infinities += int(np.count_nonzero(np.isinf(new)))
    found.had_nans |= bool(np.isnan(old).any())
    found.had_infinities |= bool(np.isinf(old).any())
    change = np.abs(new - old)[np.isfinite(old) & np.isfinite(new)]
    return int(np.count_nonzero(moved)), float(change.max(initial=0)), float(change.sum())


def _widened(values: Array, out: Array) -> Array:
    if values.dtype == out.dtype:
        return values
    if values.dtype == BFLOAT16 and out.dtype == FLOAT32:  # it is the upper half; astype is far slower
        wide = bits(out)
        wide[...] = bits(values)
        wide <<= 16
    else:
        out[...] = values
    return out
