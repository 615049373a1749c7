"""The case's model, from torch.nn."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from conformance import spec

from ..layers import array_names
from ..unsupported import translation_of
from .attention import Attend, Attention, rotate
from .attention import Tensors as Tensors
from .dropout import Dropout
from .experts import Experts


class Network(nn.Module):
    """A chain of layers. Those that need more than their input also get the batch."""

    def __init__(self, model: spec.Model, shape: spec.Shape = ()) -> None:
        """`shape` is that of the input, if there is one."""
        super().__init__()
        self.specs, self.layers = model, nn.ModuleList()
        for layer in model:
            shaped = _BY_SHAPE.get(type(layer))
            self.layers.append(shaped(layer, shape) if shaped else translation_of(layer, _LAYERS)(layer))
            shape = shape and layer.output_shape(shape)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        for module in self.layers:
            x = (
                module(x, batch)
                if isinstance(module, Attention | Bags | Residual | Branches | Network)
                else module(x)
            )
        return x


class Residual(nn.Module):
    def __init__(self, layer: spec.Residual, shape: spec.Shape) -> None:
        super().__init__()
        self.body, self.shortcut = Network(layer.body, shape), Network(layer.shortcut, shape)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return torch.add(self.body(x, batch), self.shortcut(x, batch))


class Branches(nn.Module):
    def __init__(self, layer: spec.Branches, shape: spec.Shape) -> None:
        super().__init__()
        self.branches = nn.ModuleList(Network(branch, shape) for branch in layer.branches)
        self.join = translation_of(layer.join, _JOINS)(layer.join)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        output: Tensor = self.join([branch(x, batch) for branch in self.branches], batch)
        return output


class Shared(Network):
    """`tie_weights` puts the model's own modules in it."""


class Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any) -> Tensor:
        return self.function(*arguments)


class Learned(nn.Module):
    def __init__(self, layer: spec.Learned) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(layer.shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.expand(len(x), *self.weight.shape)


class Unused(nn.Identity):
    def __init__(self, layer: spec.Unused) -> None:
        super().__init__()
        self.unused = Network((layer.layer,))


class Positions(nn.Embedding):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(torch.arange(x.shape[1], device=x.device))


class Bags(nn.Module):
    def __init__(self, layer: spec.EmbeddingBags) -> None:
        super().__init__()
        self.specs = layer.tables
        self.layers = nn.ModuleList(
            nn.EmbeddingBag(t.rows, t.width, mode="mean" if t.pooling == "mean" else "sum")
            for t in self.specs
        )

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        features = [x]
        for table, module in zip(self.specs, self.layers, strict=True):
            ids, lengths = batch[f"{table.name}.ids"], batch[f"{table.name}.lengths"]
            used = torch.arange(table.longest, device=x.device) < lengths[:, None]
            weights = batch[f"{table.name}.weights"][used] if table.pooling == "weighted" else None
            features.append(module(ids[used], lengths.cumsum(0) - lengths, weights))
        return torch.cat(features, 1)


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.LSTM | nn.GRU], layer: spec.LSTM | spec.GRU) -> None:
        super().__init__()
        self.rnn = kind(layer.inputs, layer.hidden, batch_first=True)
        nn.init.zeros_(self.rnn.get_parameter("bias_hh_l0")).requires_grad_(False)  # the spec has one bias

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.rnn(x)[0]
        return output


class SamePadded(nn.Module):
    """torch's own "same" needs stride 1."""

    def __init__(self, layer: spec.Conv, conv: nn.Module) -> None:
        super().__init__()
        self.spec, self.conv = layer, conv

    def forward(self, x: Tensor) -> Tensor:
        padding = self.spec.windows(tuple(x.shape[2:])).padding
        output: Tensor = self.conv(functional.pad(x, [cells for axis in reversed(padding) for cells in axis]))
        return output


class FlatBatchNorm(nn.BatchNorm1d):
    """torch has none for more than three spatial axes, so they become one."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(2)).view_as(x)


def _batch_norm(c: spec.BatchNorm, shape: spec.Shape) -> nn.Module:
    kind = FlatBatchNorm if len(shape) > 5 else _nd("BatchNorm", shape[2:] or (1,))
    module: nn.Module = kind(c.features, c.eps, c.momentum)
    return module.train(not c.frozen)


def _nd(name: str, axes: tuple[int, ...]) -> Any:
    return getattr(nn, f"{name}{len(axes)}d")


def _conv(c: spec.Conv) -> nn.Module:
    conv = partial(_nd("Conv", c.kernel), c.inputs, c.outputs, c.kernel, c.stride)
    options = {"dilation": c.dilation, "groups": c.groups, "bias": c.bias}
    if c.padding == "same" and c.stride > 1:
        return SamePadded(c, conv(**options))
    module: nn.Module = conv(c.padding, **options)
    return module


_LAYERS: dict[type, Callable[[Any], nn.Module]] = {
    spec.Linear: lambda c: nn.Linear(c.inputs, c.outputs, c.bias),
    spec.Conv: _conv,
    spec.ConvTranspose: lambda c: _nd("ConvTranspose", c.kernel)(
        c.inputs, c.outputs, c.kernel, c.stride, c.padding
    ),
    spec.Embedding: lambda c: nn.Embedding(c.rows, c.width, sparse=c.sparse),
    spec.EmbeddingBags: Bags,
    spec.Positions: lambda c: Positions(c.length, c.width),
    spec.Learned: Learned,
    spec.Attention: Attention,
    spec.Rotary: lambda c: Function(partial(rotate, base=c.base)),
    spec.Experts: Experts,
    spec.LSTM: partial(Recurrent, nn.LSTM),
    spec.GRU: partial(Recurrent, nn.GRU),
    spec.LayerNorm: lambda c: nn.LayerNorm(c.features, c.eps),
    spec.RMSNorm: lambda c: nn.RMSNorm(c.features, c.eps),
    spec.GroupNorm: lambda c: nn.GroupNorm(c.groups, c.features, c.eps),
    spec.MaxPool: lambda c: _nd("MaxPool", c.kernel)(c.kernel, c.stride, c.padding, ceil_mode=c.ceil_mode),
    spec.AvgPool: lambda c: _nd("AvgPool", c.kernel)(
        c.kernel, c.stride, c.padding, c.ceil_mode, c.count_padding
    ),
    spec.AdaptiveAvgPool: lambda c: _nd("AdaptiveAvgPool", c.size)(c.size),
    spec.ReLU: lambda _: nn.ReLU(),
    spec.LeakyReLU: lambda c: nn.LeakyReLU(c.slope),
    spec.GELU: lambda c: nn.GELU("tanh" if c.tanh else "none"),
    spec.SiLU: lambda _: nn.SiLU(),
    spec.Tanh: lambda _: nn.Tanh(),
    spec.Sigmoid: lambda _: nn.Sigmoid(),
    spec.Scale: lambda c: Function(lambda x: x * c.factor),
    spec.SoftCap: lambda c: Function(lambda x: c.cap * torch.tanh(x / c.cap)),
    spec.Dropout: Dropout,
    spec.Flatten: lambda _: nn.Flatten(),
    spec.Reshape: lambda c: Function(lambda x: x.reshape(*x.shape[: c.axis], *c.shape)),
    spec.Transpose: lambda c: Function(lambda x: x.transpose(c.first, c.second)),
    spec.Slice: lambda c: Function(lambda x: x.narrow(c.axis, c.start, c.stop - c.start)),
    spec.Mean: lambda c: Function(lambda x: x.mean(c.axis)),
    spec.Sum: lambda c: Function(lambda x: x.sum(c.axis)),
    spec.Unused: Unused,
}
_JOINS: dict[type, Callable[[Any], nn.Module]] = {
    spec.Add: lambda _: Function(lambda parts, _: reduce(torch.add, parts)),
    spec.Multiply: lambda _: Function(lambda parts, _: reduce(torch.mul, parts)),
    spec.Concat: lambda c: Function(lambda parts, _: torch.cat(parts, c.axis)),
    spec.Attend: Attend,
}
_BY_SHAPE: dict[type, Callable[[Any, spec.Shape], nn.Module]] = {
    spec.BatchNorm: _batch_norm,
    spec.Residual: Residual,
    spec.Branches: Branches,
    spec.Shared: lambda c, shape: Shared(c.body, shape),
}

# Where a parameter lives in its layer's module, if not under its canonical name.
_PATHS: dict[type, dict[str, str]] = {
    Recurrent: {"weight_ih": "rnn.weight_ih_l0", "weight_hh": "rnn.weight_hh_l0", "bias": "rnn.bias_ih_l0"},
    SamePadded: {"weight": "conv.weight", "bias": "conv.bias"},
}


def build_network(case: spec.Case) -> tuple[Network, dict[str, str]]:
    """The network, and the path in it of each canonical parameter and buffer."""
    network = Network(case.model, case.data.shape)
    tie_weights(network)
    paths = {}
    for layer, prefix, module in named_layers(network):
        for role in array_names(layer):
            paths[f"{layer.name}.{role}"] = f"{prefix}.{_PATHS.get(type(module), {}).get(role, role)}"
    return network, paths


def tie_weights(network: Network) -> None:
    modules = {layer.name: module for layer, _, module in named_layers(network) if array_names(layer)}
    for holder in _holders(network):
        for index, layer in enumerate(holder.specs):
            if hasattr(layer, "name") and array_names(layer):
                holder.layers[index] = modules[layer.name]
            if isinstance(layer, spec.Linear) and layer.tied_to:
                holder.layers[index].weight = modules[layer.tied_to].weight


def called_layers(network: Network) -> Iterator[nn.Module]:
    """Those that the forward pass reaches."""
    for layer in network.layers:
        if isinstance(layer, Residual | Branches | Network):
            inner = layer.branches if isinstance(layer, Branches) else layer.children()
            for branch in (layer,) if isinstance(layer, Network) else inner:
                assert isinstance(branch, Network)
                yield from called_layers(branch)
        elif not isinstance(layer, Unused):
            yield layer


def named_layers(network: Network) -> list[tuple[Any, str, nn.Module]]:
    """The spec, path and module of each layer that has a name, but for its uses in a `Shared`."""
    paths = {module: path for path, module in network.named_modules()}
    shared = {each for module in network.modules() if isinstance(module, Shared) for each in _holders(module)}
    return [
        (layer, paths[module], module)
        for holder in _holders(network)
        if holder not in shared
        for layer, module in zip(holder.specs, holder.layers, strict=True)
        if hasattr(layer, "name")
    ]


def _holders(network: Network) -> list[Network | Bags]:
    return [module for module in network.modules() if isinstance(module, Network | Bags)]
