"""Layers that hold other layers, and the model that they all add up to."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

from conformance.errors import InputError
from conformance.spec.base import Shape, parts
from conformance.spec.layers.axes import Flatten, Gather, Mean, Reshape, Scatter, Slice, Sum, Transpose
from conformance.spec.layers.base import BaseLayer
from conformance.spec.layers.dense import (
    Embedding,
    EmbeddingBags,
    Fp8Linear,
    Learned,
    Linear,
    Positions,
    Table,
)
from conformance.spec.layers.elementwise import (
    GELU,
    Dropout,
    LeakyReLU,
    ReLU,
    Scale,
    Sigmoid,
    SiLU,
    SoftCap,
    Tanh,
)
from conformance.spec.layers.joins import Add, Attend, Concat, GridSample, Multiply
from conformance.spec.layers.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from conformance.spec.layers.sequence import GRU, LSTM, Attention, Experts, Rotary
from conformance.spec.layers.spatial import (
    AdaptiveAvgPool,
    AdaptiveMaxPool,
    AvgPool,
    Conv,
    ConvTranspose,
    MaxPool,
    Resize,
)

Join = Add | Multiply | Concat | Attend | GridSample
"""Any way to join branches."""


class Branches(BaseLayer, frozen=True):
    """Gives its input to each of several models, and joins their outputs. An empty one passes it on."""

    branches: Annotated[tuple[tuple[Layer, ...], ...], Meta(min_length=2)]
    join: Join

    def output_shape(self, shape: Shape) -> Shape:
        return self.join.output_shape([output_shape(branch, shape) for branch in self.branches])


class Shared(BaseLayer, frozen=True):
    """Applies layers that the model also has elsewhere, with the very same parameters and buffers.

    It cannot hold a `Dropout`, or `Experts` with a balancing loss.
    """

    body: tuple[Layer, ...]

    def output_shape(self, shape: Shape) -> Shape:
        return output_shape(self.body, shape)


class Residual(BaseLayer, frozen=True):
    """`body(x) + shortcut(x)`. An empty shortcut passes `x` on."""

    body: tuple[Layer, ...]
    shortcut: tuple[Layer, ...] = ()

    def output_shape(self, shape: Shape) -> Shape:
        body, shortcut = output_shape(self.body, shape), output_shape(self.shortcut, shape)
        if body != shortcut:
            raise InputError(f"Residual: the body gives shape {body} and the shortcut {shortcut}")
        return body


class Unused(BaseLayer, frozen=True):
    """A layer that the optimizer knows of, but that is never called and so gets no gradient."""

    layer: Layer


Layer = (
    Linear | Fp8Linear | Conv | ConvTranspose | Embedding | EmbeddingBags | Positions | Learned
    | Attention | Rotary | Experts | LSTM | GRU
    | BatchNorm | LayerNorm | RMSNorm | GroupNorm
    | MaxPool | AvgPool | AdaptiveAvgPool | AdaptiveMaxPool | Resize
    | ReLU | LeakyReLU | GELU | SiLU | Tanh | Sigmoid | Scale | SoftCap | Dropout
    | Flatten | Reshape | Transpose | Slice | Gather | Scatter | Mean | Sum
    | Residual | Branches | Shared | Unused
)  # fmt: skip
"""Any layer."""
Model = tuple[Layer, ...]
"""Layers that are applied one after the other."""


def all_layers(model: Model) -> list[Layer]:
    """Every layer, nested ones included."""
    return [part for layer in model for part in parts(layer) if isinstance(part, Layer)]


@lru_cache(maxsize=64)  # the judge asks at every step
def param_shapes(model: Model) -> dict[str, Shape]:
    """The shape of each parameter, by its full name, such as `fc1.weight`."""
    return {name: shape for layer in all_layers(model) for name, shape in layer.param_shapes().items()}


def buffer_shapes(model: Model) -> dict[str, Shape]:
    """The shape of each array that is state but does not train, such as `bn.running_mean`."""
    return {name: shape for layer in all_layers(model) for name, shape in layer.buffer_shapes().items()}


def sparse_params(model: Model) -> set[str]:
    """The names of the parameters whose gradients are sparse."""
    tables = (x for layer in model for x in parts(layer) if isinstance(x, Embedding | Table))
    tied = {
        layer.tied_to for layer in all_layers(model) if isinstance(layer, Linear)
    }  # which adds a dense one
    return {f"{table.name}.weight" for table in tables if table.sparse and table.name not in tied}


def output_shape(model: Model, shape: Shape) -> Shape:
    """What the model makes of an input of this shape. Raises `InputError` if a layer cannot take it."""
    for layer in model:
        shape = layer.output_shape(shape)
        if min(shape) < 1:
            raise InputError(f"{layer!r} leaves nothing of its input")
    return shape


def branches_of(layer: Layer) -> tuple[Model, ...]:
    """The models that a layer gives its input to."""
    match layer:
        case Branches():
            return layer.branches
        case Residual():
            return layer.body, layer.shortcut
        case Shared():
            return (layer.body,)
    return ()


def calls(model: Model, shape: Shape) -> Iterator[tuple[Layer, Shape]]:
    """Each layer that a forward pass calls, nested ones included, with the shape of its input."""
    for layer in model:
        yield layer, shape
        for branch in branches_of(layer):
            yield from calls(branch, shape)
        shape = layer.output_shape(shape)


def input_readers(model: Model) -> list[Layer | None]:
    """The first layer on each path that computes with the input's values. None is a path without one."""
    for layer in model:
        if branches := branches_of(layer):
            return [reader or layer for branch in branches for reader in input_readers(branch)]
        if not isinstance(layer, Flatten | Reshape | Transpose | Slice | Unused):
            return [] if isinstance(layer, Learned) else [layer]
    return [None]
