"""Reads llama.cpp's GGUF files, through its `gguf` package."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conformance.errors import InputError
from conformance.tensors import dtypes, views
from conformance.tensors.casts import cast
from conformance.tensors.formats.libraries import library, reading
from conformance.tensors.quantised import Grid, Quantised
from conformance.tensors.tensor import BYTE, Array, LazyTensor, Shape, TensorFile, Tensors

_KIND = "GGUF file"


class _Layout(NamedTuple):
    """Of a type whose values are evenly spaced."""

    bits: int
    group: int  # elements that share a scale
    codes: slice  # the bytes of a block that hold them
    zero: int | None = None  # the code for 0, unless there is an offset
    ends: tuple[int, int] = (0x00, 0xFF)  # what those bytes hold if all codes are the lowest, or the highest


_LAYOUTS = {
    "Q4_0": _Layout(4, 32, slice(2, None), 8),
    "Q4_1": _Layout(4, 32, slice(4, None)),
    "Q5_0": _Layout(5, 32, slice(2, None), 16),
    "Q5_1": _Layout(5, 32, slice(4, None)),
    "Q8_0": _Layout(8, 32, slice(2, None), 128, (0x80, 0x7F)),
    "Q2_K": _Layout(2, 16, slice(16, 80)),
    "Q3_K": _Layout(3, 16, slice(0, 96), 4),
    "Q4_K": _Layout(4, 32, slice(16, None)),
    "Q5_K": _Layout(5, 32, slice(16, None)),
    "Q6_K": _Layout(6, 16, slice(0, 192), 32),
}


def read_gguf(path: Path) -> Tensors:
    gguf, file = library("gguf", path, f"a {_KIND}"), TensorFile(path)
    with reading(path, _KIND):
        reader = gguf.GGUFReader(path)
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise InputError(f"{path}: saved for a big-endian machine, which is not supported")
        return {each.name: _tensor(gguf, file, each) for each in reader.tensors}


def _tensor(gguf: Any, file: TensorFile, entry: Any) -> LazyTensor:
    kind, shape = entry.tensor_type, tuple(entry.shape.tolist()[::-1])
    length, size = gguf.GGML_QUANT_SIZES[kind]
    if length == 1:
        return file.tensor(
            entry.data_offset, shape, dtypes.BFLOAT16 if kind.name == "BF16" else entry.data.dtype
        )
    stored = file.tensor(entry.data_offset, (entry.n_bytes,), BYTE)

    def decode(blocks: Array) -> Array:
        with reading(file.path, _KIND):
            return np.asarray(gguf.dequantize(blocks, kind))

    def by_blocks(function: Callable[[Array], Array], shape: Shape, dtype: dtypes.Dtype) -> LazyTensor:
        each = int(np.prod(shape)) * size // (stored.size or 1)  # values that a block gives

        def read(start: int, stop: int) -> Array:
            blocks = stored.read(start // each * size, -(-stop // each) * size).reshape(-1, size)
            return function(blocks).reshape(-1)[start % each :][: stop - start].astype(dtype, copy=False)

        return LazyTensor(shape, dtype, read) if each else views.run_of(cast(stored, dtype), 0, shape)

    grid = None
    if layout := _LAYOUTS.get(kind.name):
        groups, probe = (*shape[:-1], shape[-1] // layout.group), partial(_probe, decode, layout)
        # The older types store a group's scale and offset as they are, and the K types two factors of each.
        stored_as = dtypes.FLOAT16 if length == layout.group else dtypes.FLOAT32
        offsets = by_blocks(lambda blocks: probe(blocks)[0], groups, stored_as)
        zeros = LazyTensor(groups, BYTE, lambda start, stop: np.full(stop - start, layout.zero, BYTE))
        grid = Grid(
            f"uint{layout.bits}",
            by_blocks(partial(_codes, decode, layout), shape, BYTE),
            (*(1 for _ in shape[1:]), layout.group),
            by_blocks(lambda blocks: probe(blocks)[1], groups, stored_as),
            None if layout.zero is None else zeros,
            offsets if layout.zero is None else None,
            is_foreign=length != layout.group,
        )
    return Quantised(shape, dtypes.FLOAT32, by_blocks(decode, shape, dtypes.FLOAT32).read, grid=grid)


def _probe(decode: Callable[[Array], Array], layout: _Layout, blocks: Array) -> tuple[Array, Array]:
    """Each group's lowest value and its step. The package gives only values, so it is asked for both ends."""
    ends, trial = [], blocks.copy()
    for filling in layout.ends:
        trial[:, layout.codes] = filling
        ends.append(decode(trial).reshape(-1, layout.group)[:, :1].astype(np.float64))
    return ends[0], (ends[1] - ends[0]) / (2**layout.bits - 1)


def _codes(decode: Callable[[Array], Array], layout: _Layout, blocks: Array) -> Array:
    lowest, step = _probe(decode, layout, blocks)
    above = decode(blocks).reshape(-1, layout.group) - lowest
    return np.asarray(np.nan_to_num(np.rint(above / np.where(step, step, 1))))
