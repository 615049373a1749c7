"""Simple arithmetic on the values of a lazy tensor."""

import math
from dataclasses import replace

import numpy as np

from conformance.tensors.dtypes import all_finite
from conformance.tensors.tensor import LazyTensor, from_array


def divided(tensor: LazyTensor, scale: float) -> LazyTensor:
    if scale == 1:
        return tensor
    return replace(tensor, read=lambda start, stop: (tensor.read(start, stop) / scale).astype(tensor.dtype))


def copied(tensor: LazyTensor) -> LazyTensor:
    return from_array(tensor.load().copy())


def is_finite(tensor: LazyTensor) -> bool:
    return all(map(all_finite, tensor.chunks()))


def is_zero(tensor: LazyTensor) -> bool:
    return not any(chunk.any() for chunk in tensor.chunks())


def norm(tensor: LazyTensor) -> float:
    wide = (chunk.astype(np.float64) for chunk in tensor.chunks())
    return math.sqrt(sum(float(np.einsum("i,i", chunk, chunk)) for chunk in wide))
