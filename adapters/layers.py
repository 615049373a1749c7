"""What several adapters have to know about the spec's layers."""

from typing import Any

from conformance import spec

# Their input has its channels first, so a framework that has them last moves them.
ON_IMAGES = (
    spec.Conv | spec.ConvTranspose | spec.BatchNorm | spec.GroupNorm
    | spec.MaxPool | spec.AvgPool | spec.AdaptiveAvgPool
)  # fmt: skip


def roles(layer: Any) -> list[str]:
    """What follows a layer's or a table's name in those of its parameters and buffers."""
    if isinstance(layer, spec.Table):
        return ["weight"]
    return [name.removeprefix(f"{layer.name}.") for name in layer.param_shapes() | layer.buffer_shapes()]
