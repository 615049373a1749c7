"""A frozen random generator. NumPy's may change between versions, and libm's log and cos differ."""

import hashlib
import math

import numpy as np

from conformance.spec.base import Shape
from conformance.spec.record import Array


class Draws:
    """SHAKE-128 of a label, turned into numbers by exactly rounded arithmetic alone."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._calls = 0

    def _words(self, shape: Shape) -> Array:
        self._calls += 1
        stream = hashlib.shake_128(f"{self._label}#{self._calls}".encode())
        return np.frombuffer(stream.digest(4 * math.prod(shape)), "<u4").astype(np.int64).reshape(shape)

    def integers(self, shape: Shape, below: int) -> Array:
        return self._words(shape) % below

    def uniform(self, shape: Shape, low: float, high: float) -> Array:
        return np.asarray(low + (high - low) * (self._words(shape) / 2**32))

    def normal(self, shape: Shape) -> Array:
        """Bell-shaped, with mean 0 and variance 1: a sum of three uniform draws."""
        return np.asarray(self._words((3, *shape)).sum(axis=0) / 2**31 - 3)
