"""A tensor that is stored as small codes, with a scale for each block. It reads as what they stand for."""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from conformance.errors import InputError
from conformance.tensors import views
from conformance.tensors.dtypes import FLOAT8_E4M3, FLOAT32, Dtype
from conformance.tensors.tensor import BYTE, Array, LazyTensor, Shape, from_array

FLOAT4 = "float4_e2m1fn"
ONE = from_array(np.ones((), np.float32))


class Grid(NamedTuple):
    """An element is (code - zero) × scale + offset. All but the codes have one value for each block."""

    kind: str  # of the codes, such as int4 or float8_e4m3fn
    codes: LazyTensor  # unpacked, a byte each
    block: Shape
    scales: LazyTensor
    zeros: LazyTensor | None = None
    offsets: LazyTensor | None = None
    is_foreign: bool = False  # its quantiser is not known, or searches for its scales

    def by_element(self) -> list[LazyTensor]:
        """The codes, scales, zeros and offsets in float32, each with the whole shape."""
        of_blocks = self.scales, self.zeros, self.offsets
        return [views.elementwise(self.codes, FLOAT32, _widened), *map(self._spread_out, of_blocks)]

    @property
    def counts(self) -> Shape:
        """Of the blocks along each axis."""
        return tuple(-(-size // length) for size, length in zip(self.codes.shape, self.block, strict=True))

    def _spread_out(self, blocks: LazyTensor | None) -> LazyTensor:
        shape, block, counts = (1, *self.codes.shape), (1, *self.block), (1, *self.counts)
        if blocks is None:
            return LazyTensor(shape[1:], FLOAT32, lambda start, stop: np.zeros(stop - start, FLOAT32))
        if blocks.size != np.prod(counts):
            raise InputError(
                f"{blocks.size:,} scales do not fit {list(shape[1:])} in blocks of {list(block[1:])}"
            )
        table = views.deferred(counts, FLOAT32, lambda: blocks.load().astype(FLOAT32))

        def rectangle(rows: range, columns: range) -> Array:
            place = np.unravel_index(np.arange(rows.start, rows.stop), shape[:-1] or (1,))
            lines = table.load().reshape(*counts[:-1] or (1,), -1)[tuple(map(np.floor_divide, place, block))]
            first, skipped = divmod(columns.start, block[-1])
            wanted: Array = lines[:, first : -(-columns.stop // block[-1])].repeat(block[-1], axis=1)
            return wanted[:, skipped : skipped + len(columns)]

        return views.from_rectangles(shape[1:], FLOAT32, shape[-1], rectangle)


@dataclass(frozen=True, eq=False)
class Quantised(LazyTensor):
    grid: Grid | None = None  # none where only its library can decode it


def grid_of(tensor: object) -> Grid | None:
    return tensor.grid if isinstance(tensor, Quantised) else None


def on_grid(grid: Grid) -> Quantised:
    if len(grid.block) != len(grid.codes.shape) or min(grid.block, default=1) < 1:
        raise InputError(f"{list(grid.codes.shape)} has no blocks of {list(grid.block)}")
    codes, scales, zeros, offsets = grid.by_element()

    def read(start: int, stop: int) -> Array:
        values = codes.read(start, stop)
        if grid.zeros:
            values -= zeros.read(start, stop)
        values *= scales.read(start, stop)
        return values + offsets.read(start, stop) if grid.offsets else values

    is_known = grid.codes.dtype.itemsize == 1 and grid.codes.dtype != np.bool_
    return Quantised(grid.codes.shape, FLOAT32, read, grid.codes.shard, grid=grid if is_known else None)


def along_axis(
    codes: LazyTensor, scales: LazyTensor, zeros: LazyTensor, axis: int | None = None
) -> Quantised:
    """PyTorch's own kind, with one scale in all or one for each index along an axis."""
    block = tuple(1 if index == axis else size or 1 for index, size in enumerate(codes.shape))
    return on_grid(Grid(codes.dtype.name, codes, block, scales, zeros))


def from_float4(packed: LazyTensor, shape: Shape) -> Quantised:
    codes = views.elementwise(
        unpacked(packed, shape, 4), FLOAT8_E4M3, _values(FLOAT4).astype(FLOAT8_E4M3).take
    )
    return on_grid(
        Grid(FLOAT4, codes, shape if codes.size else (1,) * len(shape), ONE if codes.size else codes)
    )


def unpacked(packed: LazyTensor, shape: Shape, width: int) -> LazyTensor:
    """Unsigned codes of so many bits, each word's lowest first."""
    each = 8 * packed.dtype.itemsize // width

    def read(start: int, stop: int) -> Array:
        data = packed.read(start // each, -(-stop // each)).view(BYTE)
        codes = np.stack([(data >> shift) & (1 << width) - 1 for shift in range(0, 8, width)], axis=1)
        return codes.reshape(-1)[start % each :][: stop - start]

    return LazyTensor(shape, BYTE, read, packed.shard)


@cache
def levels(kind: str) -> Array:
    """The values that a code can have, in order."""
    if integer := re.fullmatch(r"(u?)int([1-8])", kind):
        count = 1 << int(integer[2])
        return (
            np.arange(count, dtype=FLOAT32)
            if integer[1]
            else np.arange(-count // 2, count // 2, dtype=FLOAT32)
        )
    if not (kind.startswith(("float4_", "float8_")) and hasattr(ml_dtypes, kind)):
        raise InputError(f"codes of the unknown kind {kind!r}")
    values = _values(kind)
    return np.array(sorted(set(values[np.isfinite(values)].tolist())), FLOAT32)


def _widened(codes: Array) -> Array:
    if codes.dtype.name.startswith("float8"):  # a table is quicker than the cast
        return _values(codes.dtype.name).take(codes.view(BYTE))
    return codes.astype(FLOAT32)


@cache
def _values(kind: str) -> Array:
    """Of each bit pattern of a float."""
    dtype: Dtype = np.dtype(getattr(ml_dtypes, kind))
    with np.errstate(invalid="ignore"):
        return np.arange(1 << int(kind[5]), dtype=BYTE).view(dtype).astype(FLOAT32)
