"""Lazy rearrangements of tensors, which stream as their inputs do.

Each sees its tensors as matrices, cut at one axis into rows and columns, and says how to read a
rectangle of the result.
"""

import math
import weakref
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from conformance.errors import InputError
from conformance.results.text import some
from conformance.tensors.dtypes import Dtype
from conformance.tensors.tensor import CHUNK, Array, LazyTensor, Shape

WINDOW_BYTES = 16 << 20
_WINDOWS_KEPT = 6  # enough for three fused parts, their transpose, the target and the previous target
_WORTH_SEEKING = 4096  # elements to skip in each row, above which a read per row beats reading through


def reshape(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    return run_of(tensor, 0, shape)


def run_of(tensor: LazyTensor, first: int, shape: Shape) -> LazyTensor:
    """As many of its elements as fill the shape, from the `first` on."""

    def read(start: int, stop: int) -> Array:
        return tensor.read(first + start, first + stop)

    return LazyTensor(shape, tensor.dtype, read, tensor.shard, is_plain=tensor.is_plain)


def elementwise(tensor: LazyTensor, dtype: Dtype, function: Callable[[Array], Array]) -> LazyTensor:
    def read(start: int, stop: int) -> Array:
        return function(tensor.read(start, stop))

    return LazyTensor(tensor.shape, dtype, read, is_plain=tensor.is_plain)


def transpose(tensor: LazyTensor, axes: Sequence[int] | None = None) -> LazyTensor:
    """Reverses the axes by default. A matrix streams; more dimensions are loaded whole."""
    natural = tuple(range(len(tensor.shape)))
    order = natural[::-1] if axes is None else tuple(axes)
    shape = tuple(tensor.shape[axis] for axis in order)
    if order == natural:
        return tensor
    if len(order) > 2:
        return deferred(shape, tensor.dtype, lambda: tensor.load().transpose(order))

    def rectangle(rows: range, columns: range) -> Array:
        return read_rectangle(tensor, shape[0], columns, rows).T

    return windowed(from_rectangles(shape, tensor.dtype, shape[1], rectangle))


def split(tensor: LazyTensor, axis: int, sizes: Sequence[int]) -> list[LazyTensor]:
    inner = math.prod(tensor.shape[axis + 1 :])

    def part(first: int, end: int) -> LazyTensor:
        def rectangle(rows: range, columns: range) -> Array:
            return read_rectangle(tensor, tensor.shape[axis] * inner, rows, _shift(columns, first * inner))

        shape = _resized(tensor.shape, axis, end - first)
        return from_rectangles(shape, tensor.dtype, (end - first) * inner, rectangle)

    return [part(first, end) for first, end in pairwise(accumulate(sizes, initial=0))]


def join(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    if len({(part.dtype, len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        listed = some(f"{part.dtype} {list(part.shape)}" for part in parts)
        raise InputError(f"{listed} do not join along axis {axis}")
    if len(parts) == 1:
        return reshape(parts[0], parts[0].shape)
    edges = list(accumulate((math.prod(part.shape[axis:]) for part in parts), initial=0))

    def rectangle(rows: range, columns: range) -> Array:
        pieces = []
        for index in range(bisect_right(edges, columns.start) - 1, bisect_left(edges, columns.stop)):
            left, right = edges[index : index + 2]
            if overlap := range(max(left, columns.start), min(right, columns.stop)):
                pieces.append(read_rectangle(parts[index], right - left, rows, _shift(overlap, -left)))
        return np.concatenate(pieces, axis=1)

    shape = _resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return from_rectangles(shape, parts[0].dtype, edges[-1], rectangle)


def tiled(tiles: Sequence[tuple[Shape, LazyTensor]], axis: int = 0) -> LazyTensor:
    """From tiles that form a grid, each with the index of its first element."""
    if axis == len(tiles[0][0]):
        return tiles[0][1]
    slabs = defaultdict(list)
    for tile in tiles:
        slabs[tile[0][axis]].append(tile)
    parts = [tiled(slabs[start], axis + 1) for start in sorted(slabs)]
    if sorted(slabs) != list(accumulate((part.shape[axis] for part in parts[:-1]), initial=0)):
        raise InputError(f"its parts leave a gap or overlap along axis {axis}")
    return join(parts, axis)


def deferred(shape: Shape, dtype: Dtype, load: Callable[[], Array]) -> LazyTensor:
    """For what can only be had whole: it is loaded when first read, and dropped when others are."""

    def read(start: int, stop: int) -> Array:
        try:
            return np.ascontiguousarray(load()).reshape(-1)[start:stop]
        except MemoryError:
            raise InputError(
                f"out of memory for a {dtype} {list(shape)} that has to be loaded whole"
            ) from None

    whole = LazyTensor(shape, dtype, read)
    return replace(whole, read=_Window(whole, whole.size).read)


def windowed(tensor: LazyTensor) -> LazyTensor:
    """For what is slow to read in small pieces: it is read ahead, a window at a time."""
    window = _Window(tensor, WINDOW_BYTES // tensor.dtype.itemsize)

    def read(start: int, stop: int) -> Array:
        run = window.read(start, stop)
        if CHUNK < stop == tensor.size:  # a pass has ended, and the next tensor needs the memory
            window.drop()
        return run

    return replace(tensor, read=read, is_plain=False)


class _Window:
    """Holds a run of a tensor's elements. Only the last few windows filled keep theirs."""

    def __init__(self, tensor: LazyTensor, length: int) -> None:
        self.tensor = tensor
        self.length = length
        self.held: tuple[int, Array] | None = None

    def read(self, start: int, stop: int) -> Array:
        held = self.held
        if held is None or start < held[0] or stop > held[0] + held[1].size:
            first = 0 if self.tensor.size <= self.length else start
            held = self._fill(first, min(max(first + self.length, stop), self.tensor.size))
        return held[1][start - held[0] : stop - held[0]]

    def drop(self) -> None:
        self.held = None
        with suppress(ValueError):  # the windows beneath it may have pushed it out already
            _filled.remove(weakref.ref(self))

    def _fill(self, start: int, stop: int) -> tuple[int, Array]:
        if self.held is None:
            _filled.append(weakref.ref(self))
        if len(_filled) > _WINDOWS_KEPT and (oldest := _filled.popleft()()):
            oldest.held = None
        self.held = held = (start, self.tensor.read(start, stop))
        return held


_filled: deque[weakref.ref[_Window]] = deque()


def from_rectangles(
    shape: Shape, dtype: Dtype, width: int, rectangle: Callable[[range, range], Array]
) -> LazyTensor:
    def read(start: int, stop: int) -> Array:
        # A run of elements is the end of one row, some whole rows, and the start of another.
        run = np.empty(stop - start, dtype)
        done = 0
        while done < run.size:
            row, column = divmod(start + done, width)
            left = run.size - done
            rows = range(row, row + (1 if column else max(1, left // width)))
            piece = rectangle(rows, range(column, min(width, column + left)))
            run[done : done + piece.size].reshape(piece.shape)[...] = piece
            done += piece.size
        return run

    return LazyTensor(shape, dtype, read)


def read_rectangle(tensor: LazyTensor, width: int, rows: range, columns: range) -> Array:
    result = np.empty((len(rows), len(columns)), tensor.dtype)
    if len(rows) == 1 or width - len(columns) > _WORTH_SEEKING:
        for index, row in enumerate(rows):
            result[index] = tensor.read(row * width + columns.start, row * width + columns.stop)
        return result
    step = max(1, CHUNK // width)
    for index in range(0, len(rows), step):
        band = rows[index : index + step]
        values = tensor.read(band.start * width, band.stop * width).reshape(-1, width)
        result[index : index + step] = values[:, columns.start : columns.stop]
    return result


def _shift(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
