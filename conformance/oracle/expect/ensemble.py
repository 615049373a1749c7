"""How far rounding alone can move each element: the spread of the oracle when it runs with noise."""

import copy
import math
import random
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from conformance.oracle.arithmetic import Arithmetic, Value
from conformance.oracle.tensor import Tensor
from conformance.spec import Array
from conformance.spec.base import Shape
from conformance.spec.precision import UNIT_ROUNDOFF, Precision

MEMBERS = 32

PER_TERM = 1 / 32  # what each term of a sum adds, in roundoffs of the accumulator
_SPLIT_FROM = 256  # terms. A shorter sum has too few parts to matter
_BATCH_ELEMENTS = 2**19  # members run together while their arrays stay about this small

Key = TypeVar("Key", bound=Hashable)


class Noise(Arithmetic):
    """Float64 with noise of the size of the case's rounding, for several members at once."""

    def __init__(self, precision: Precision, members: int, seed: int, products: str | None = None) -> None:
        super().__init__()
        self.products = products
        self._unit = max(UNIT_ROUNDOFF[name] for name in (precision.products, products) if name)
        self._weight_unit = UNIT_ROUNDOFF[precision.weights]
        self._wide_unit = min(self._weight_unit, UNIT_ROUNDOFF["float32"])  # of sums and scalars
        self._has_16_bits = precision.products in ("bfloat16", "float16")
        self._members = members
        self._offsets = random.Random(seed)
        self._in_update = False

    def rounded(self, value: Value, terms: int, narrowed_to: str | None = None) -> Value:
        unit = UNIT_ROUNDOFF[narrowed_to] if narrowed_to else self._unit
        return self._perturb(value, _size(value) * (unit + terms * PER_TERM * self._wide_unit))

    def cancelled(self, total: Value, magnitude: Value) -> Value:
        return self._perturb(total, self._unit * magnitude)

    def accumulated(self, total: Value, terms: int) -> Value:
        return self._perturb(total, total * (self._unit + terms * PER_TERM * self._wide_unit))

    def added_in_parts(self, total: Value, terms: int) -> Value:
        if not self._has_16_bits or terms < _SPLIT_FROM:
            return total
        return self._perturb(total, _size(total) * (self._unit * math.sqrt(terms) / 32))

    def off_by(self, value: Value, sigma: Value) -> Value:
        return self._perturb(value, sigma)

    def intermediate(self, value: Value) -> Value:
        if not self._in_update:
            return value
        return self._perturb(value, value * (self._unit if value.ndim > 1 else self._wide_unit))

    def for_update(self) -> Arithmetic:
        noise = copy.copy(self)
        noise._unit, noise._in_update = self._weight_unit, True
        return noise

    def _perturb(self, value: Value, size: Value) -> Value:
        noisy = self._normal((self._members, *value.shape[1:])) * size
        noisy += value
        return noisy

    def _normal(self, shape: Shape) -> Array:
        # Drawing anew would cost more than all the arithmetic, so cut a random stretch from a pool.
        count = math.prod(shape)
        pool = _pool(max(count.bit_length() + 1, 18))
        start = int(self._offsets.random() * (len(pool) - count))
        return pool[start : start + count].reshape(shape)


def _size(value: Value) -> Value:
    size = np.abs(value[0])  # members differ too little to matter here
    size += math.sqrt(np.vdot(size, size) / size.size)
    return size


@cache
def _pool(log2_size: int) -> Array:
    return np.asarray(np.random.RandomState(0).standard_normal(2**log2_size))  # frozen, unlike `default_rng`


class Estimate(NamedTuple):
    value: Array  # exact
    sigma: Array | float = 0.0  # per element, the root mean square distance of the noisy runs from it


@np.errstate(all="ignore")  # injected infinities, and branches that `where` discards
def spread(
    precision: Precision,
    elements: int,
    run: Callable[[Arithmetic], dict[Key, Tensor]],
    *,
    bounded: bool,
    products: str | None = None,
) -> dict[Key, Estimate]:
    exact = {key: tensor.numpy() for key, tensor in run(Arithmetic()).items()}
    if not bounded:
        return {key: Estimate(value) for key, value in exact.items()}
    together = next(n for n in (MEMBERS, 8, 1) if n == 1 or n * elements <= _BATCH_ELEMENTS)
    runs = MEMBERS // together
    squares = {key: np.zeros(value.shape) for key, value in exact.items()}
    for seed in range(runs):
        for key, tensor in run(Noise(precision, together, seed, products)).items():
            squares[key] += np.square(tensor.value - exact[key]).mean(axis=0)
    return {key: Estimate(value, np.sqrt(squares[key] / runs)) for key, value in exact.items()}
