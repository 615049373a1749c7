"""Finds a quantised tensor's scales beside it, under the names that serving stacks give them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import ml_dtypes
import numpy as np

from conformance.errors import InputError, blaming
from conformance.tensors import views
from conformance.tensors.digests import Entry
from conformance.tensors.dtypes import FLOAT32, is_integer
from conformance.tensors.quantised import Grid, from_float4, grid_of, on_grid, unpacked
from conformance.tensors.quantised_classes import scaled_by
from conformance.tensors.tensor import BYTE, LazyTensor, Shape
from conformance.weights.reading.weights import Weights

_SCALE = re.compile(r"(.+)_scale(_inv)?", re.DOTALL)  # DeepSeek's `_inv` multiplies too
_FLATTENED = re.compile(r"(?<![^.])_(\w+?)(?:_qdata|(_scale|_zero_point))$")
_COMPANIONS = ("_packed", "_zero_point", "_shape", "_global_scale", "_scale_2")
_OF_ACTIVATIONS = re.compile(r"(^|[._])(input|input_global|[qkv]|kv|prob)_(scale|zero_point)$")
_INT8, _E8M0 = np.dtype(np.int8), np.dtype(ml_dtypes.float8_e8m0fnu)


def respelt(weights: Weights, other: Mapping[str, Entry]) -> Weights:
    """torchao saves the parts of `weight` as `_weight_qdata`, `_weight_scale` and so on."""
    names = {x: x if x in other else _FLATTENED.sub(r"\1\2", x) for x in weights.tensors}
    return weights.renamed(names) if len(set(names.values())) == len(names) else weights


def scaled_groups(
    tensors: Mapping[str, Entry], is_paired: Callable[[str], bool]
) -> dict[str, dict[str, str]]:
    """For each tensor whose scale has no partner, the names of its parts by their endings."""
    groups = {}
    for scale in tensors:
        if (match := _SCALE.fullmatch(scale)) and not is_paired(scale):
            parts = {end: match[1] + end for end in ("", *_COMPANIONS) if match[1] + end in tensors}
            codes = tensors.get(parts.get("_packed", match[1]))
            if codes and codes.size and (_holds_codes(codes) or "_packed" in parts):
                groups[match[1]] = parts | {"_scale": scale}
    return groups


def with_scales(
    weights: Weights, groups: dict[str, dict[str, str]], is_paired: Callable[[str], bool]
) -> Weights:
    """Each group becomes one quantised tensor."""
    if not groups:
        return weights
    made = {}
    for name, group in groups.items():
        parts = {end: x for end, part in group.items() if isinstance(x := weights.tensors[part], LazyTensor)}
        with blaming(repr(name)):
            if len(parts) < len(group):
                raise InputError("a digest cannot show whether it is rightly quantised; take a full snapshot")
            made[name] = on_grid(_grid(parts))
    codes = {group.get("_packed", name): name for name, group in groups.items()}
    taken = {part for group in groups.values() for part in group.values()} - codes.keys()
    spare = [name for name in weights.tensors if _OF_ACTIVATIONS.search(name) and not is_paired(name)]
    rest = weights.without([*taken, *spare]).noting("left out as the scales of activations", spare)
    rest = rest.renamed({name: codes.get(name, name) for name in rest.tensors})
    return replace(rest, tensors=rest.tensors | made)


def _holds_codes(tensor: Entry) -> bool:
    return grid_of(tensor) is not None or (tensor.dtype.itemsize == 1 and tensor.dtype != np.bool_)


def _grid(parts: dict[str, LazyTensor]) -> Grid:
    codes, scales, zeros = parts.get("_packed") or parts[""], parts["_scale"], parts.get("_zero_point")
    kind = codes.dtype.name
    if scales.dtype == BYTE:  # MX's powers of two, where a file has no dtype for them
        scales = views.elementwise(scales, _E8M0, lambda values: values.view(_E8M0))
    if codes.dtype == BYTE and scales.dtype.itemsize == 1:
        codes = from_float4(codes, (*codes.shape[:-1], 2 * codes.shape[-1]))
    if halves := grid_of(codes):
        kind, codes = halves.kind, halves.codes
    elif codes.dtype == np.int32 and "_shape" in parts:
        kind, codes, zeros = _from_words(codes, tuple(parts["_shape"].load().tolist()), zeros)
    elif codes.dtype.itemsize > 1:
        raise InputError(f"its codes are packed in {codes.dtype}, and nothing says how")
    elif codes.dtype == _INT8 and _is_int4(codes):
        kind = "int4"
    if is_integer(scales.dtype):
        raise InputError(f"its scales are {scales.dtype}")
    if "_scale_2" in parts:
        scales = scaled_by(scales, parts["_scale_2"].load())
    if "_global_scale" in parts:
        scales = scaled_by(scales, 1 / parts["_global_scale"].load().astype(FLOAT32))
    return Grid(kind, codes, _block(codes.shape, scales.shape), scales, zeros, is_foreign=True)


def _is_int4(codes: LazyTensor) -> bool:
    """Kept a byte each. Codes that are smaller still are those of a scale that is too large."""
    largest = 0
    for chunk in codes.chunks():
        if (largest := max(largest, int(chunk.max()), -1 - int(chunk.min()))) > 7:
            return False
    return largest >= 3


def _from_words(
    words: LazyTensor, shape: Shape, zeros: LazyTensor | None
) -> tuple[str, LazyTensor, LazyTensor | None]:
    """compressed-tensors packs each row into int32, raised so that no code is negative."""
    width = next((each for each in (4, 8, 2) if -(-shape[-1] * each // 32) == words.shape[-1]), 0)
    if not width or words.shape[:-1] != shape[:-1]:
        raise InputError(f"{list(words.shape)} words do not hold {list(shape)} codes of 2, 4 or 8 bits")

    def signed(packed: LazyTensor, length: int) -> LazyTensor:
        padded = unpacked(packed, (*packed.shape[:-1], packed.shape[-1] * 32 // width), width)
        codes = views.split(padded, len(padded.shape) - 1, [length])[0]
        return views.elementwise(codes, _INT8, lambda values: (values - (1 << width - 1)).view(_INT8))

    if zeros and zeros.dtype == np.int32:  # packed too, but down the columns
        zeros = views.transpose(signed(views.transpose(zeros), shape[0]))
    return f"int{width}", signed(words, shape[-1]), zeros


def _block(shape: Shape, counts: Shape) -> Shape:
    """Scales with fewer axes are for the first ones. Blocks of a power of two may end in a short one."""
    counts = (*counts, *(1 for _ in shape))[: len(shape)]
    if not all(counts):
        raise InputError("it has no scales")
    even = [-(-size // count) for size, count in zip(shape, counts, strict=True)]
    is_tiled = len(set(even[-2:])) > 1 and min(even[-2:]) > 1
    powers = [1 << (length - 1).bit_length() for length in even]
    return tuple(
        power if (size % count or is_tiled) and -(-size // power) == count else length
        for size, count, length, power in zip(shape, counts, even, powers, strict=True)
    )
