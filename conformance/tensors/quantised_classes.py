"""Reads torchao's tensors by their attributes, which a live one and a pickled one have alike."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from conformance.tensors import views
from conformance.tensors.dtypes import FLOAT32
from conformance.tensors.quantised import FLOAT4, Grid, Quantised, from_float4, on_grid
from conformance.tensors.tensor import Array, LazyTensor, Shape

_ONE_CODE_A_BYTE = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")
_MICROSCALED = ("MXTensor", "NVFP4Tensor")


def from_torchao(class_name: str, shape: Shape, attributes: Mapping[str, Any]) -> Quantised | None:
    """None for another class. The tensors among the attributes are lazy ones."""
    package, kind = class_name.partition(".")[0], class_name.rpartition(".")[2]
    if package != "torchao" or kind not in (*_ONE_CODE_A_BYTE, *_MICROSCALED):
        return None
    codes, scales, block = attributes["qdata"], attributes["scale"], attributes["block_size"]
    if kind in _ONE_CODE_A_BYTE:
        narrow = re.search(r"\.(int\d)\b", str(attributes.get("target_dtype")))
        levels = narrow[1] if narrow else "int7" if attributes.get("reduce_range") else codes.dtype.name
        return on_grid(Grid(levels, codes, tuple(block), scales, attributes.get("zero_point")))
    levels = codes.dtype.name
    if (*codes.shape[:-1], 2 * codes.shape[-1]) == shape and (halves := from_float4(codes, shape).grid):
        levels, codes = FLOAT4, halves.codes
    elif codes.shape != shape or not levels.startswith("float"):
        return None
    if attributes.get("is_swizzled_scales"):
        scales = _unswizzled(scales, codes.size // shape[-1], shape[-1] // block)
    if (overall := attributes.get("per_tensor_scale")) is not None:
        scales = scaled_by(scales, overall.load())
    return on_grid(Grid(levels, codes, (*(1 for _ in shape[1:]), block), scales))


def scaled_by(scales: LazyTensor, overall: Array) -> LazyTensor:
    """`overall` has one number for the whole tensor, or for each of its experts."""

    def load() -> Array:
        rows = scales.load().astype(FLOAT32).reshape(overall.size, -1)
        return np.asarray(rows * overall.reshape(-1, 1), FLOAT32)

    return views.deferred(scales.shape, FLOAT32, load)


def _unswizzled(scales: LazyTensor, rows: int, columns: int) -> LazyTensor:
    """Tensor cores take them in padded tiles of 128 × 4, each with its four bands of rows side by side."""

    def load() -> Array:
        tiles = scales.load().reshape(-(-rows // 128), -1, 32, 4, 4)
        return tiles.transpose(0, 3, 2, 1, 4).reshape(128 * len(tiles), -1)[:rows, :columns]

    return views.deferred((rows, columns), scales.dtype, load)
