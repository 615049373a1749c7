"""Tells a tensor that was drawn anew from a table that was changed. In doubt it is a table."""

import math
import re
from collections.abc import Collection
from functools import cache

import numpy as np

from conformance.tensors.tensor import CHUNK, Array, LazyTensor, Tensors

# Running statistics, and the vectors of a spectral norm.
_FOLLOWS_WEIGHTS = re.compile(r"((running|moving)_(mean|var|variance)|(weight|\.)_[uv])$")
_BIAS = re.compile(r"\b(b|bias(_\w+)?|in_proj_bias)$")
_FEWEST_IN_PARAMETER = 8
_FEWEST_IN_BUFFER = 32  # a buffer is more often a table, so it has to show more
_SIZE_RATIO = 8
_DEVIATIONS = 5  # that a correlation may have by chance


def redrawn(names: Collection[str], stored: Tensors, live: Tensors, params: Collection[str]) -> set[str]:
    """Those of `names` that another seed may have given their live values."""

    @cache
    def is_another_draw(name: str) -> bool:
        old, new = stored[name], live[name]
        if _FOLLOWS_WEIGHTS.search(name):
            return True
        if old.size < (_FEWEST_IN_PARAMETER if name in params else _FEWEST_IN_BUFFER):
            return name in params and len(old.shape) == 2
        return _are_unrelated(old, new) and _is_noise(old) and _is_noise(new)

    # A bias may be too short to show anything, so it goes with the matrix of its layer.
    biases = {name for name in names if name in params and _BIAS.search(name)}
    asked = set(map(_layer, biases))
    matrices = (name for name in params if _layer(name) in asked and len(stored[name].shape) > 1)
    layers = {_layer(name) for name in matrices if is_another_draw(name)}
    return {name for name in names if (name in biases and _layer(name) in layers) or is_another_draw(name)}


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _are_unrelated(stored: LazyTensor, live: LazyTensor) -> bool:
    """Of about the same size, and with nothing else in common."""
    old, new = _sample(stored), _sample(live)
    is_as_large = old.std() / _SIZE_RATIO <= new.std() <= old.std() * _SIZE_RATIO
    return bool(is_as_large and (new - old).std() > old.std() / 2 > 0)


def _is_noise(tensor: LazyTensor) -> bool:
    """In a table the values are in order, or neighbours along some axis are alike."""
    values = _sample(tensor)
    steps = np.diff(values)
    if (steps >= 0).all() or (steps <= 0).all():
        return False
    scaled = (values - values.mean()) / values.std()
    strides = {math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))}
    products = (scaled[stride:] * scaled[:-stride] for stride in strides if stride < scaled.size)
    return all(abs(each.sum()) < _DEVIATIONS * math.sqrt(max(each.size, each @ each)) for each in products)


def _sample(tensor: LazyTensor) -> Array:
    return tensor.read(0, min(tensor.size, CHUNK)).astype(np.float64)
