"""The case's model, from torch.nn."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from conformance import spec

from ..layers import array_names
from ..unsupported import translation_of
from .attention import Attention
from .attention import Tensors as Tensors
from .bags import Bags as Bags
from .layers import JOINS, LAYERS, Recurrent
from .spatial import SamePadded as SamePadded
from .spatial import batch_norm


class Network(nn.Module):
    """A chain of layers. Those that need more than their input also get the batch."""

    def __init__(self, model: spec.Model, shape: spec.Shape = ()) -> None:
        """`shape` is that of the input, if there is one."""
        super().__init__()
        self.specs, self.layers = model, nn.ModuleList()
        for layer in model:
            shaped = _BY_SHAPE.get(type(layer))
            self.layers.append(shaped(layer, shape) if shaped else translation_of(layer, LAYERS)(layer))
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
        self.join = translation_of(layer.join, JOINS)(layer.join)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        output: Tensor = self.join([branch(x, batch) for branch in self.branches], batch)
        return output


class Shared(Network):
    """`tie_weights` puts the model's own modules in it."""


class Unused(nn.Identity):
    def __init__(self, layer: spec.Unused) -> None:
        super().__init__()
        self.unused = Network((layer.layer,))


_BY_SHAPE: dict[type, Callable[[Any, spec.Shape], nn.Module]] = {
    spec.BatchNorm: batch_norm,
    spec.Residual: Residual,
    spec.Branches: Branches,
    spec.Shared: lambda c, shape: Shared(c.body, shape),
    spec.Unused: lambda c, _: Unused(c),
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
        if isinstance(layer, Shared):
            yield from called_layers(layer)
        elif isinstance(layer, Residual):
            yield from (*called_layers(layer.body), *called_layers(layer.shortcut))
        elif isinstance(layer, Branches):
            for branch in layer.branches:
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
