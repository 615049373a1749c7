"""The model of rounding: where the oracle's noisy runs get their noise, and how much."""

import copy
import math
import random
from functools import cache

import numpy as np

from conformance.oracle.arithmetic import Arithmetic, Value
from conformance.spec import Array
from conformance.spec.base import Shape
from conformance.spec.precision import SINGLE, UNIT_ROUNDOFF, Precision

PER_TERM = 1 / 32  # what each term of a sum adds, in roundoffs of the accumulator
_PER_REPEAT = 1 / 8  # what each of a sum's equal terms adds, in the same roundoffs
_PER_ADDITION = 0.3  # the root mean square of a rounding, over the most that it can be
_MOST_DRIFTING = 64  # terms. A 16-bit sum of more soon stops growing, which is no rounding but a fault
_SPLIT_FROM = 256  # terms. A shorter sum has too few parts to matter
_FP16_LEAST_NORMAL, _FP16_LEAST = 2.0**-14, 2.0**-24  # no other format's are within reach
_CLOSE = 4  # roundoffs, which are at least two steps of a format
_CONSISTENT_EVERY = 4  # one member in so many gives equal values equal noise
_CONSISTENT = np.s_[::_CONSISTENT_EVERY]
_LOG2_HASHES = 14
_UNHASHED_BITS = np.uint64(64 - _LOG2_HASHES)
_UNSEEN_BITS = np.uint64(40)  # of a float64. Values that differ only in these are equal in 16 bits


class Noise(Arithmetic):
    """Float64 with noise of the size of the case's rounding, for several members at once."""

    def __init__(self, precision: Precision, members: int, seed: int, products: str | None = None) -> None:
        super().__init__()
        self.products = products
        self._unit = max(UNIT_ROUNDOFF[name] for name in (precision.products, products) if name)
        self._weight_unit = UNIT_ROUNDOFF[precision.weights]
        self._wide_unit = min(self._weight_unit, UNIT_ROUNDOFF["float32"])  # of sums and scalars
        self.has_16_bits = precision.products in ("bfloat16", "float16")
        self._least_normal = _FP16_LEAST_NORMAL * (precision.products == "float16")
        self._update_underflows = precision.weights == "float16"
        self._members = members
        self._has_consistent = seed * members % _CONSISTENT_EVERY == 0
        self._offsets = random.Random(seed)
        self._in_update = False

    def rounded(self, value: Value, terms: int, narrowed_to: str | None = None) -> Value:
        unit = UNIT_ROUNDOFF[narrowed_to] if narrowed_to else self._unit
        of_sum = SINGLE if narrowed_to else self._wide_unit
        return self._perturb(value, _size(value, unit + terms * PER_TERM * of_sum, self._least_normal))

    def cancelled(self, total: Value, magnitude: Value) -> Value:
        return self._perturb(total, self._unit * magnitude)

    def accumulated(self, total: Value, terms: int) -> Value:
        return self._perturb(total, total * (self._unit + terms * PER_TERM * self._wide_unit))

    def of_squares(self, total: Value, roots: Value) -> Value:
        """A running sum rounds the same way each time that it takes the same term."""
        terms = roots[0].size // total[0].size
        if terms * _PER_REPEAT * self._wide_unit < 2 * self._unit:
            return total
        kept = [axis for axis, length in enumerate(total.shape[1:]) if length > 1]
        rows = np.moveaxis(np.abs(roots[0]), kept, range(len(kept))).reshape(-1, terms)
        drift = _PER_REPEAT * self._wide_unit * np.sqrt(_equal_pairs(rows)).reshape(total.shape[1:])
        return self._perturb(total, drift * total) if drift.any() else total

    def added_in_parts(self, total: Value, terms: int) -> Value:
        if not self.has_16_bits or terms < _SPLIT_FROM:
            return total
        return self._perturb(total, _size(total, self._unit * math.sqrt(terms) / 32))

    def added_one_by_one(self, total: Value, terms: Value, counts: Array) -> Value:
        if not self.has_16_bits or terms.shape[-2] == 1:
            return total
        # Partial sums wander as far as the terms' size takes them. Terms of one sign also drift.
        size = _PER_ADDITION * np.abs(terms[0]).sum(-2) + PER_TERM * np.minimum(
            counts, _MOST_DRIFTING
        ) * np.abs(total[0])
        size += self._least_normal * np.sqrt(counts) * (size > 0)
        return self._perturb(total, self._unit * size * (counts > 1))

    def matmul(self, a: Value, b: Value) -> Value:
        """Where a sum's terms are all alike, as for a repeated token, its roundings all go one way."""
        product, terms = a @ b, a.shape[-1]
        if terms * PER_TERM * self._wide_unit < self._unit:
            return product
        drift = _likeness(a[0], -1) * (2 * terms * PER_TERM * self._wide_unit) * _likeness(b[0], -2)
        return self._perturb(product, drift * product[0]) if drift.max() > self._unit else product

    def tipped(self, gradient: Value, candidates: Value, peak: Value) -> Value:
        # Among many close candidates, the one that a backend takes might win in none of the members.
        reach = np.fmax(_CLOSE * self._unit * np.abs(peak), candidates.std(axis=0))
        close = (candidates < peak) & (candidates > peak - reach)
        stakes = gradient * close
        return self._perturb(stakes, stakes / 2) - stakes if close.any() else stakes

    def in_accumulator(self, value: Value) -> Value:
        return self._perturb(value, self._wide_unit * value)

    def off_by(self, value: Value, sigma: Value) -> Value:
        return self._perturb(value, sigma)

    def intermediate(self, value: Value) -> Value:
        if not self._in_update:
            return value
        if value.ndim == 1:  # a scalar
            return self._perturb(value, value * self._wide_unit)
        noisy = self._perturb(value, value * self._unit)
        return self._underflowed(noisy) if self._update_underflows else noisy

    def for_update(self) -> Arithmetic:
        noise = copy.copy(self)
        noise._unit, noise._in_update = self._weight_unit, True
        noise._least_normal *= self._update_underflows  # autocast does not reach the optimizer
        return noise

    def _underflowed(self, value: Value) -> Value:
        """Small fp16 numbers lie on an even grid, so a gradient's square may be half off, or 0."""
        places = np.abs(value) / _FP16_LEAST
        near = np.rint(np.abs(self._perturb(places, np.minimum(places, 1) / 2)))
        return np.where(np.abs(value) < _FP16_LEAST_NORMAL, np.copysign(near * _FP16_LEAST, value), value)

    def _perturb(self, value: Value, size: Value) -> Value:
        noisy = self._normal((self._members, *value.shape[1:])) * size
        if self._has_consistent and noisy.size > len(noisy):
            some = noisy[_CONSISTENT]
            their_size = size[_CONSISTENT] if getattr(size, "ndim", 0) == noisy.ndim else size
            np.multiply(self._consistent(value[_CONSISTENT], len(some)), their_size, out=some)
        noisy += value
        # An infinite norm clips the other gradients to 0.
        if self._in_update and not math.isfinite(np.vdot(value, value)):
            return np.where(np.isfinite(value), noisy, value)
        return noisy

    def _consistent(self, value: Value, members: int) -> Array:
        """A hash of each value, since equal values round alike: the errors of repeated rows add up."""
        if self._least_normal:  # small fp16 numbers round alike if they lie between the same two steps
            between = np.copysign((np.abs(value) // _FP16_LEAST + 0.5) * _FP16_LEAST, value)
            value = np.where((np.abs(value) < self._least_normal) & (value != 0), between, value)
        odd = self._offsets.getrandbits(64 * members) | _lowest_bits(members)
        salts = np.ndarray((members,) + (1,) * (value.ndim - 1), "<u8", odd.to_bytes(8 * members, "little"))
        bits = np.asarray(value, np.float64).view(np.uint64)
        hashes: Array = (bits >> _UNSEEN_BITS if self.has_16_bits else bits) * salts
        hashes >>= _UNHASHED_BITS
        return _by_hash().take(hashes.view(np.int64), mode="wrap")  # quicker than checking the range

    def _normal(self, shape: Shape) -> Array:
        # Drawing anew would cost more than all the arithmetic, so cut a random stretch from a pool.
        count = math.prod(shape)
        pool = _pool(count.bit_length() + 1 if count >> 17 else 18)
        start = int(self._offsets.random() * (len(pool) - count))
        return pool[start : start + count].reshape(shape)


def _size(value: Value, unit: float, least_normal: float = 0.0) -> Value:
    size = np.abs(value, order="C")  # each member's own, since they may have taken different branches
    first = size[0]
    rms = math.sqrt(np.vdot(first, first) / first.size)
    size += rms and max(rms, least_normal)  # below that, a format's steps get no finer
    size *= unit
    return size


def _likeness(x: Array, axis: int) -> Array:
    """1 where the values along the axis are equal, and near 0 where their signs are random."""
    squares = np.square(x).sum(axis, keepdims=True) * x.shape[axis]
    return np.asarray(np.square(x.sum(axis, keepdims=True)) / np.where(squares > 0, squares, 1))


def _equal_pairs(rows: Array) -> Array:
    """For each row, how many ordered pairs of its places hold the same value, other than 0."""
    rows, places = np.sort(rows), np.arange(rows.shape[1])
    is_new = (np.diff(rows, prepend=0) != 0) | (rows == 0)
    return np.asarray(2 * (places - np.maximum.accumulate(places * is_new, axis=1)).sum(1))


@cache
def _lowest_bits(words: int) -> int:
    return sum(1 << 64 * word for word in range(words))


@cache
def _pool(log2_size: int) -> Array:
    return np.asarray(np.random.RandomState(0).standard_normal(2**log2_size))  # frozen, unlike `default_rng`


@cache
def _by_hash() -> Array:
    return np.concatenate([[0.0], _pool(18)[1 : 2**_LOG2_HASHES]])  # zeros are alike too, but do not round
