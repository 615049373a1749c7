"""The case's model, from megengine.module and megengine.functional."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import megengine.functional as F
import megengine.module as M
import numpy as np
from megengine import Parameter, Tensor

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Shape

from ..graphs import slice_index
from ..unsupported import framework_class, translation_of
from .packing import Packing, Region, Tensors

MASK = "dropout mask of "


class Module(M.Module):  # type: ignore[misc]  # MegEngine has no types
    """A layer that is given the batch beside its input."""


class Network(Module):
    def __init__(self, model: spec.Model, shape: Shape) -> None:
        super().__init__()
        self.specs = model
        shapes = [shape and spec.output_shape(model[:index], shape) for index in range(len(model))]
        self.layers = [translation_of(c, _LAYERS)(c, x) for c, x in zip(model, shapes, strict=True)]

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        for module in self.layers:
            x = module(x, batch) if isinstance(module, Module) else module(x)
        return x


class Residual(Module):
    def __init__(self, layer: spec.Residual, shape: Shape) -> None:
        super().__init__()
        self.body, self.shortcut = Network(layer.body, shape), Network(layer.shortcut, shape)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return self.body(x, batch) + self.shortcut(x, batch)


class Branches(Module):
    def __init__(self, layer: spec.Branches, shape: Shape) -> None:
        super().__init__()
        self.spec, self.join = layer.join, translation_of(layer.join, _JOINS)
        self.branches = [Network(branch, shape) for branch in layer.branches]

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return self.join(self.spec, [branch(x, batch) for branch in self.branches])


class Unused(Module):
    def __init__(self, layer: spec.Unused) -> None:
        super().__init__()
        self.unused = Network((layer.layer,), shape=())  # it has no input

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return x


class Function(Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return self.function(x)


class Learned(Module):
    def __init__(self, layer: spec.Learned) -> None:
        super().__init__()
        self.example, self.weight = layer.shape, Parameter(np.zeros(layer.shape, np.float32))

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return F.broadcast_to(self.weight, (x.shape[0], *self.example))


class Dropout(Module):
    """It leaves its mask in the batch, under `MASK` and its name."""

    def __init__(self, layer: spec.Dropout) -> None:
        super().__init__()
        self.key, self.dropout = MASK + layer.name, M.Dropout(layer.rate)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        # A zero would not show whether it was kept, so a one stands in for it, with the same gradient.
        is_zero = (x.detach() == 0).astype(x.dtype)
        y = self.dropout(x + is_zero)
        batch[self.key] = y.detach() != 0
        return y - y.detach() * is_zero


class Positions(Module):
    def __init__(self, layer: spec.Positions) -> None:
        super().__init__()
        self.table = M.Embedding(layer.length, layer.width)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return x + self.table(_count_to(self.table.num_embeddings))


class Bags(Module):
    """MegEngine has no embedding bag. Its users look up padded ids and mask the padding."""

    def __init__(self, layer: spec.EmbeddingBags) -> None:
        super().__init__()
        self.specs = layer.tables
        self.layers = [M.Embedding(table.rows, table.width) for table in layer.tables]

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        features = [x]
        for table, lookup in zip(self.specs, self.layers, strict=True):
            lengths = F.expand_dims(batch[f"{table.name}.lengths"], 1)
            weights = (_count_to(table.longest) < lengths).astype("float32")
            if table.pooling == "weighted":
                weights = weights * batch[f"{table.name}.weights"]
            pooled = (lookup(batch[f"{table.name}.ids"]) * F.expand_dims(weights, 2)).sum(axis=1)
            features.append(pooled / F.maximum(lengths, 1) if table.pooling == "mean" else pooled)
        return F.concat(features, axis=1)


class Attention(Module):
    """Its masks are floats. MegEngine turns a boolean one into that by `x[mask] = …`, which gives garbage."""

    def __init__(self, layer: spec.Attention, shape: Shape) -> None:
        super().__init__()
        self.padded, self.attention = layer.padded, M.MultiHeadAttention(layer.width, layer.heads)
        self.later = None  # `is_causal` is only a hint that this is the mask
        if layer.causal and shape:
            self.later = Tensor(np.triu(np.full((shape[1], shape[1]), -np.inf), 1))

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        padding = F.log(batch["mask"].astype("float32")) if self.padded else None
        return self.attention(x, x, x, key_padding_mask=padding, attn_mask=self.later)[0]


class LSTM(Module):
    def __init__(self, layer: spec.LSTM) -> None:
        super().__init__()
        self.lstm = M.LSTM(layer.inputs, layer.hidden, batch_first=True)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return self.lstm(x)[0]


class AsImages(Module):
    """For a normalisation that takes only (N, C, H, W)."""

    def __init__(self, norm: M.Module, shape: Shape) -> None:
        super().__init__()
        self.norm, self.example = norm, shape[1:]

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        images = x.reshape(-1, self.example[0], math.prod(self.example[1:]), 1)
        return self.norm(images).reshape(-1, *self.example)


def _count_to(length: int) -> Tensor:
    return Tensor(list(range(length)))  # a symbolic trace does not know the shape of F.arange


def _nd(name: str, axes: tuple[int, ...]) -> Any:
    return framework_class(M, f"{name}{len(axes)}d")


def _conv(c: spec.Conv, shape: Shape) -> M.Module:
    def conv(padding: tuple[int, ...]) -> M.Module:
        kernel, margin = (c.kernel, padding) if len(c.kernel) > 1 else (*c.kernel, *padding)
        return _nd("Conv", c.kernel)(
            c.inputs, c.outputs, kernel, c.stride, margin, c.dilation, c.groups, c.bias
        )

    sides = c.windows(shape[2:] or c.kernel).padding
    before, after = zip(*sides, strict=True)
    if before == after:
        return conv(before)
    return M.Sequential(M.Pad(((0, 0), (0, 0), *sides)), conv((0,) * len(sides)))  # there is no "same"


def _batch_norm(c: spec.BatchNorm, shape: Shape) -> M.Module:
    kind = M.BatchNorm2d if len(shape) > 3 else M.BatchNorm1d
    norm = kind(c.features, c.eps, momentum=1 - c.momentum)  # it weights the old value
    norm.train(not c.frozen)  # `freeze` would stop the gain and bias from training too
    return AsImages(norm, shape) if len(shape) > 4 else norm


def _group_norm(c: spec.GroupNorm, shape: Shape) -> M.Module:
    norm = M.GroupNorm(c.groups, c.features, c.eps)
    return norm if len(shape) in (0, 4) else AsImages(norm, shape)


def _avg_pool(c: spec.AvgPool, _: Shape) -> M.Module:
    counting = {"mode": "average"} if c.padding and c.count_padding else {}
    return _nd("AvgPool", c.kernel)(c.kernel, c.stride, c.padding, **counting)


# Each is given the layer and the shape of its input.
_LAYERS: dict[type, Callable[[Any, Shape], M.Module]] = {
    spec.Linear: lambda c, _: M.Linear(c.inputs, c.outputs, c.bias),
    spec.Conv: _conv,
    spec.ConvTranspose: lambda c, _: _nd("ConvTranspose", c.kernel)(
        c.inputs, c.outputs, c.kernel, c.stride, c.padding
    ),
    spec.Embedding: lambda c, _: M.Embedding(c.rows, c.width),
    spec.EmbeddingBags: lambda c, _: Bags(c),
    spec.Positions: lambda c, _: Positions(c),
    spec.Learned: lambda c, _: Learned(c),
    spec.Attention: Attention,
    spec.LSTM: lambda c, _: LSTM(c),
    spec.BatchNorm: _batch_norm,
    spec.LayerNorm: lambda c, _: M.LayerNorm(c.features, c.eps),
    spec.GroupNorm: _group_norm,
    spec.MaxPool: lambda c, _: _nd("MaxPool", c.kernel)(c.kernel, c.stride, c.padding),
    spec.AvgPool: _avg_pool,
    spec.AdaptiveAvgPool: lambda c, _: _nd("AdaptiveAvgPool", c.size)(c.size),
    spec.ReLU: lambda *_: M.ReLU(),
    spec.LeakyReLU: lambda c, _: M.LeakyReLU(c.slope),
    spec.GELU: lambda *_: M.GELU(),
    spec.SiLU: lambda *_: M.SiLU(),
    spec.Tanh: lambda *_: M.Elemwise("tanh"),
    spec.Sigmoid: lambda *_: M.Sigmoid(),
    spec.Scale: lambda c, _: Function(lambda x: x * c.factor),
    spec.SoftCap: lambda c, _: Function(lambda x: c.cap * F.tanh(x / c.cap)),
    spec.Dropout: lambda c, _: Dropout(c),
    spec.Flatten: lambda *_: Function(lambda x: F.flatten(x, 1)),
    spec.Reshape: lambda c, shape: Function(lambda x: x.reshape(-1, *c.output_shape(shape)[1:])),
    spec.Transpose: lambda c, shape: Function(
        lambda x: F.swapaxes(x, c.first % len(shape), c.second % len(shape))
    ),
    spec.Slice: lambda c, shape: Function(lambda x: x[slice_index(c, len(shape))]),
    spec.Mean: lambda c, _: Function(lambda x: F.mean(x, c.axis)),
    spec.Sum: lambda c, _: Function(lambda x: F.sum(x, c.axis)),
    spec.Residual: Residual,
    spec.Branches: Branches,
    spec.Shared: lambda c, shape: Network(c.body, shape),
    spec.Unused: lambda c, _: Unused(c),
}
_JOINS: dict[type, Callable[[Any, list[Tensor]], Tensor]] = {
    spec.Add: lambda _, parts: reduce(F.add, parts),
    spec.Multiply: lambda _, parts: reduce(F.mul, parts),
    spec.Concat: lambda c, parts: F.concat(parts, c.axis),
}
_MADE_FOR_A_SHAPE = spec.Conv | spec.Attention | spec.BatchNorm | spec.GroupNorm

# The one parameter that each computes with. LSTM never reads the weights of its cells.
_FLAT = {spec.Attention: "io_weight_bias", spec.LSTM: "_flatten_weights"}


def build_network(case: spec.Case) -> tuple[Network, Tensors, Packing]:
    """The network, its tensors, and how the case's tensors are packed into these."""
    network = Network(case.model, case.data.shape)
    _refuse_sharing_across_shapes(case)
    modules: dict[Any, M.Module] = {}
    for chain in [each for each in network.modules() if isinstance(each, Network | Bags)]:
        for index, layer in enumerate(chain.specs):
            if hasattr(layer, "name"):  # all uses of a shared layer get the first one's module
                chain.layers[index] = modules.setdefault(layer, chain.layers[index])
    named = modules.items()
    shapes = spec.param_shapes(case.model) | spec.buffer_shapes(case.model)
    tensors: Tensors = {}
    regions: dict[str, Region] = {}
    for layer, module in named:
        own = {path.rpartition(".")[2]: tensor for path, tensor in module.named_tensors()}
        if isinstance(layer, spec.Attention | spec.LSTM):
            tensors[layer.name] = own[_FLAT[type(layer)]]
            regions.update(_side_by_side(layer))
            continue
        for role, tensor in own.items():
            if (name := f"{layer.name}.{role}") in shapes:
                tensors[name], regions[name] = tensor, Region(name, shapes[name])
    for layer, module in named:
        if isinstance(layer, spec.Linear) and layer.tied_to:
            if f"{layer.tied_to}.weight" not in tensors:
                raise Unsupported(f"in MegEngine {layer.tied_to}.weight is part of a larger parameter")
            module.weight = tensors[f"{layer.tied_to}.weight"]
    return network, tensors, Packing(regions)


def _refuse_sharing_across_shapes(case: spec.Case) -> None:
    shapes: dict[spec.Layer, Shape] = {}
    for layer, shape in spec.calls(case.model, case.data.shape):
        if isinstance(layer, _MADE_FOR_A_SHAPE) and shapes.setdefault(layer, shape) != shape:
            raise Unsupported(f"the adapter makes {layer.name} for one shape, and it is shared between two")


def convertible(network: Network) -> list[M.Module]:
    """The innermost modules, but for those whose input is no image of the case's."""
    reshaped = {id(module.norm) for module in network.modules() if isinstance(module, AsImages)}
    innermost = (module for module in network.modules() if not [*module.children()])
    # MegEngine would take the five axes of their weights for those of a grouped 2-D convolution.
    on_volumes = M.Conv3d, M.ConvTranspose3d
    return [
        module for module in innermost if id(module) not in reshaped and not isinstance(module, on_volumes)
    ]


def _side_by_side(layer: spec.Attention | spec.LSTM) -> Iterator[tuple[str, Region]]:
    """The weights, then the biases."""
    start = 0
    for name, shape in sorted(layer.param_shapes().items(), key=lambda item: -len(item[1])):
        yield name, Region(layer.name, shape, start, transposed=isinstance(layer, spec.Attention))
        start += math.prod(shape)
