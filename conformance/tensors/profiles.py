"""An array reduced to what no layout changes: its size, its mean and evenly spaced ranks of its values.

Sorting can only bring two arrays closer, so profiles never differ by more than the arrays do.
"""

import math

import numpy as np

from conformance.tensors.tensor import Array, LazyTensor, from_array

_RANKS = 1024


def profile(array: Array) -> Array:
    values = np.sort(array.astype(np.float64), axis=None)
    values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)  # masks hold -inf
    ranks = np.linspace(0, values.size - 1, min(values.size, _RANKS)).round().astype(int)
    return np.concatenate([[array.size, values.mean()], values[ranks]])


def stored_profile(tensor: LazyTensor) -> LazyTensor:
    return from_array(profile(tensor.load()))


def size_of(found: Array) -> float:
    return float(found[0])


def values_of(found: Array) -> Array:
    return found[1:]


def distance(first: Array, second: Array) -> float:
    """Relative to the first. Infinite if the arrays have different sizes."""
    if size_of(first) != size_of(second) or first.shape != second.shape:
        return math.inf
    apart = float(np.linalg.norm(first[1:] - second[1:]))
    return apart and apart / (float(np.linalg.norm(first[1:])) or apart)
