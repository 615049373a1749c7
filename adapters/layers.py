"""What several adapters have to know about the spec's layers."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance import spec
from conformance.adapter import Unsupported

# Their input has its channels first, so a framework that has them last moves them.
ON_IMAGES = (
    spec.Conv | spec.ConvTranspose | spec.BatchNorm | spec.GroupNorm
    | spec.MaxPool | spec.AvgPool | spec.AdaptiveAvgPool | spec.AdaptiveMaxPool | spec.Resize
)  # fmt: skip


def array_names(layer: Any) -> list[str]:
    """What follows a layer's or a table's name in those of its parameters and buffers."""
    if isinstance(layer, spec.Table):
        return ["weight"]
    return [name.removeprefix(f"{layer.name}.") for name in layer.param_shapes() | layer.buffer_shapes()]


def tiling_window(
    layer: spec.AdaptiveAvgPool | spec.AdaptiveMaxPool, size: spec.Shape, framework: str
) -> spec.Shape:
    """The window with which plain pooling does the work of adaptive pooling."""
    window, rests = zip(*map(divmod, size, layer.size), strict=True)
    if any(rests):
        raise Unsupported(f"{framework} has no adaptive pooling, and these windows do not tile the image")
    return window


def seed_of(case: spec.Case, shard: int = 0) -> int:
    """For dropout. Any would do, but a run that can be repeated is easier to trace."""
    return zlib.crc32(f"{case.name}/{case.seed}/{shard}".encode())


def joined(micro_batches: Sequence[spec.Arrays]) -> spec.Arrays:
    return {name: np.concatenate([each[name] for each in micro_batches]) for name in micro_batches[0]}
