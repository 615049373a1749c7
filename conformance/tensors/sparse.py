"""PyTorch's sparse layouts, read as the dense tensors that they stand for."""

from collections.abc import Callable
from functools import lru_cache
from math import prod

import numpy as np

from conformance.errors import InputError
from conformance.tensors.tensor import Array, LazyTensor, Shape

MAX_ELEMENTS = 1 << 36  # a check takes as long as for the dense tensor


def from_coordinates(indices: LazyTensor, values: LazyTensor, shape: Shape) -> LazyTensor:
    return _dense(
        shape, values, lambda: np.ravel_multi_index(tuple(indices.load()), shape[: indices.shape[0]])
    )


def from_compressed(
    starts: LazyTensor, indices: LazyTensor, values: LazyTensor, shape: Shape, *, by_rows: bool
) -> LazyTensor:
    """Of a matrix, whose values may be blocks."""
    if len(shape) != 2:
        raise InputError(f"a compressed sparse tensor of shape {list(shape)}; only matrices are read")
    height, width = values.shape[1:] or (1, 1)

    def places() -> Array:
        lines = np.searchsorted(starts.load(), np.arange(indices.size), "right") - 1
        rows, columns = (lines, indices.load()) if by_rows else (indices.load(), lines)
        down, across = np.indices((height, width))
        corners = rows.reshape(-1, 1, 1) * height, columns.reshape(-1, 1, 1) * width
        return np.ravel_multi_index((corners[0] + down, corners[1] + across), shape)

    return _dense(shape, values, places)


def _dense(shape: Shape, values: LazyTensor, places: Callable[[], Array]) -> LazyTensor:
    """Each place is the index of an element, or of a run of them if there are fewer places than values."""
    if prod(shape) > MAX_ELEMENTS:
        raise InputError(f"a sparse tensor of shape {list(shape)}; the limit is {MAX_ELEMENTS:,} elements")

    def read(start: int, stop: int) -> Array:
        firsts, runs = _in_order(values, places)
        length = runs.shape[1]
        dense = np.zeros(stop - start + 2 * length, values.dtype)  # with room for a run that is cut
        chosen = slice(*np.searchsorted(firsts, [start - length + 1, stop]))
        np.add.at(dense, firsts[chosen, None] - start + length + np.arange(length), runs[chosen])
        return dense[length:-length]

    return LazyTensor(tuple(shape), values.dtype, read)


@lru_cache(3)  # a source, its target and the previous one
def _in_order(values: LazyTensor, places: Callable[[], Array]) -> tuple[Array, Array]:
    """The index of each run's first element, and the runs."""
    try:
        found = places().reshape(-1)
        runs = values.load().reshape(found.size, values.size // found.size if found.size else 1)
    except (TypeError, ValueError) as error:
        raise InputError(f"a sparse tensor is damaged: {error}") from None
    order = np.argsort(found, kind="stable")
    return found[order] * runs.shape[1], runs[order]
