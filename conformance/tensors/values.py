"""Simple arithmetic on the values of a lazy tensor."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance.tensors.dtypes import all_finite, bits
from conformance.tensors.tensor import Array, LazyTensor, from_array


def divided(tensor: LazyTensor, scale: float) -> LazyTensor:
    if scale == 1:
        return tensor
    return replace(tensor, read=lambda start, stop: (tensor.read(start, stop) / scale).astype(tensor.dtype))


def combined(operation: Callable[[Array, Array], Array], first: LazyTensor, second: LazyTensor) -> LazyTensor:
    """Element by element, in float64."""

    def read(start: int, stop: int) -> Array:
        return operation(*(each.read(start, stop).astype(np.float64) for each in (first, second)))

    return LazyTensor(first.shape, np.dtype(np.float64), read)


def equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Bit for bit."""
    same = (np.array_equal(bits(a), bits(b)) for a, b in zip(first.chunks(), second.chunks(), strict=True))
    return (first.shape, first.dtype) == (second.shape, second.dtype) and all(same)


def copied(tensor: LazyTensor) -> LazyTensor:
    return from_array(tensor.load().copy())


def is_finite(tensor: LazyTensor) -> bool:
    return all(map(all_finite, tensor.chunks()))


def is_zero(tensor: LazyTensor) -> bool:
    return not any(chunk.any() for chunk in tensor.chunks())


def norm(tensor: LazyTensor) -> float:
    wide = (chunk.astype(np.float64) for chunk in tensor.chunks())
    return math.sqrt(sum(float(np.einsum("i,i", chunk, chunk)) for chunk in wide))
