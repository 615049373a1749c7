"""Where each element of one of the spec's arrays lies in a Keras variable."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from conformance.spec import Array, Shape, numpy_dtype

Variable = Any  # Keras ships no types
Tensor = Any
Arrangement = Callable[[Array], Array]


class MappedVariable:
    """An arrangement only moves elements about and pads with zeros, so numbering them gives its inverse."""

    def __init__(self, variable: Variable, shape: Shape, arrange: Arrangement) -> None:
        self.variable, self.shape, self._arrange = variable, shape, arrange
        self._numbers = arrange(np.arange(1, math.prod(shape) + 1).reshape(shape)).reshape(variable.shape)
        self.used = self._numbers > 0

    def like(self, variable: Variable) -> "MappedVariable":
        return MappedVariable(variable, self.shape, self._arrange)

    def is_transposed_matrix(self) -> bool:
        return self._arrange is as_kernel and len(self.shape) == len(self.variable.shape) == 2

    def to_keras(self, x: Array) -> Array:
        return np.asarray(np.insert(x.ravel(), 0, 0)[self._numbers])

    def from_keras(self, x: Array) -> Array:
        flat = np.empty(math.prod(self.shape), x.dtype)
        flat[self._numbers[self.used] - 1] = x[self.used]
        return flat.reshape(self.shape)


def to_tensor(x: Array) -> Tensor:
    """On JAX, float64 has to be asked for."""
    return keras.ops.convert_to_tensor(x, "float64" if x.dtype == np.float64 else None)


def to_numpy(x: Tensor) -> Array:
    dtype = numpy_dtype(keras.backend.standardize_dtype(x.dtype))
    return np.array(keras.ops.convert_to_numpy(x), dtype)


def as_it_is(x: Array) -> Array:
    return x


def as_kernel(x: Array) -> Array:
    """The first two axes go last, and swap."""
    return np.moveaxis(x, (0, 1), (-1, -2)) if x.ndim > 1 else x


def as_gru(x: Array) -> Array:
    """Keras's gates are update, reset, new. Its bias has a second row, for the hidden side."""
    reset, update, new = np.split(x, 3)
    gates = np.concatenate([update, reset, new])
    return gates.T if x.ndim > 1 else np.stack([gates, np.zeros_like(gates)])
