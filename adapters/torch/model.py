"""The case's model, from torch.nn."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from conformance import spec

from ..layers import array_names
from ..unsupported import translation_of

Tensors = dict[str, Tensor]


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
            x = module(x, batch) if isinstance(module, Attention | Bags | Residual) else module(x)
        return x


class Residual(nn.Module):
    def __init__(self, layer: spec.Residual, shape: spec.Shape) -> None:
        super().__init__()
        self.body, self.shortcut = Network(layer.body, shape), Network(layer.shortcut, shape)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return torch.add(self.body(x, batch), self.shortcut(x, batch))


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


class Attention(nn.Module):
    def __init__(self, layer: spec.Attention) -> None:
        super().__init__()
        self.spec = layer
        self.query, self.key, self.value, self.out = (nn.Linear(layer.width, layer.width) for _ in range(4))
        self.attend: Callable[..., Tensor] = functional.scaled_dot_product_attention

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        layer = self.spec
        heads = (-1, layer.width // layer.heads)
        q, k, v = (
            project(x).unflatten(-1, heads).transpose(1, 2) for project in (self.query, self.key, self.value)
        )
        if layer.rotary_base:
            q, k = _rotate(q, layer.rotary_base), _rotate(k, layer.rotary_base)
        mask = batch["mask"][:, None, None, :] if layer.padded else None
        if mask is not None and layer.causal:  # the kernel takes a mask or the flag, not both
            mask = mask.expand(-1, -1, x.shape[1], -1).tril()
        y = self.attend(q, k, v, attn_mask=mask, is_causal=layer.causal and mask is None)
        output: Tensor = self.out(y.transpose(1, 2).flatten(2))
        return output


def _rotate(x: Tensor, base: float) -> Tensor:
    """torch.nn has no rotary layer; its users multiply by complex numbers of length one."""
    length, half = x.shape[-2], x.shape[-1] // 2
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    positions, pairs = (torch.arange(n, device=x.device, dtype=wide.dtype) for n in (length, half))
    angles = torch.outer(positions, base ** -(pairs / half))
    turned = torch.complex(*wide.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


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
    spec.Attention: Attention,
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
    spec.Flatten: lambda _: nn.Flatten(),
    spec.Unused: Unused,
}
_BY_SHAPE: dict[type, Callable[[Any, spec.Shape], nn.Module]] = {
    spec.BatchNorm: _batch_norm,
    spec.Residual: Residual,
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
    modules = {layer.name: module for layer, _, module in named_layers(network)}
    for layer, _, module in named_layers(network):
        if isinstance(layer, spec.Linear) and layer.tied_to:
            module.weight = modules[layer.tied_to].weight


def called_layers(network: Network) -> Iterator[nn.Module]:
    """Those that the forward pass reaches."""
    for layer in network.layers:
        if isinstance(layer, Residual):
            yield from (*called_layers(layer.body), *called_layers(layer.shortcut))
        elif not isinstance(layer, Unused):
            yield layer


def named_layers(network: Network) -> list[tuple[Any, str, nn.Module]]:
    """The spec, path and module of each layer that has a name."""
    paths = {module: path for path, module in network.named_modules()}
    return [
        (layer, paths[module], module)
        for holder in network.modules()
        if isinstance(holder, Network | Bags)
        for layer, module in zip(holder.specs, holder.layers, strict=True)
        if hasattr(layer, "name")
    ]
