"""The case's model, from megengine.module and megengine.functional."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import megengine.functional as F
import megengine.module as M
from megengine import Tensor

from conformance import spec

from ..lacking import provided, row_for
from ..layers import roles

Tensors = dict[str, Tensor]


class Module(M.Module):  # type: ignore[misc]  # MegEngine has no types
    """A layer that is given the batch beside its input."""


class Network(Module):
    def __init__(self, model: spec.Model) -> None:
        super().__init__()
        self.specs = model
        self.layers = [row_for(layer, _LAYERS)(layer) for layer in model]

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        for module in self.layers:
            x = module(x, batch) if isinstance(module, Module) else module(x)
        return x


class Residual(Module):
    def __init__(self, layer: spec.Residual) -> None:
        super().__init__()
        self.body, self.shortcut = Network(layer.body), Network(layer.shortcut)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return self.body(x, batch) + self.shortcut(x, batch)


class Unused(Module):
    def __init__(self, layer: spec.Unused) -> None:
        super().__init__()
        self.idle = Network((layer.layer,))

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return x


class Flatten(Module):
    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return F.flatten(x, 1)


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
    """MegEngine's attention takes one flat tensor. Its parts are kept apart, since groups can differ."""

    def __init__(self, layer: spec.Attention) -> None:
        super().__init__()
        self.spec = layer
        self.query, self.key, self.value, self.out = (M.Linear(layer.width, layer.width) for _ in range(4))

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        layer, parts = self.spec, (self.query, self.key, self.value, self.out)
        positions = _count_to(int(x.shape[1]))
        earlier = positions <= F.expand_dims(positions, 1)
        output, _ = F.nn.multi_head_attention(
            *(x, x, x),
            embed_dim=layer.width,
            num_heads=layer.heads,
            attn_drop=0.0,
            out_drop=0.0,
            io_weight_bias=_packed(*(part.weight.T for part in parts), *(part.bias for part in parts)),
            **dict.fromkeys(("qbias", "kbias", "vbias", "obias"), True),
            key_padding_mask=_additive(batch["mask"]) if layer.padded else None,
            attn_mask=_additive(earlier) if layer.causal else None,
        )
        return output


class LSTM(Module):
    """MegEngine's LSTM computes with one flat tensor, and never reads the weights of its cells."""

    def __init__(self, layer: spec.LSTM) -> None:
        super().__init__()
        self.lstm = M.LSTM(layer.inputs, layer.hidden, batch_first=True)
        self.cell = self.lstm.cells[0][0]

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        cell = self.cell
        weights = _packed(cell.weight_ih, cell.weight_hh, cell.bias_ih, F.zeros_like(cell.bias_hh))
        self.lstm._flatten_weights = weights.reshape(cell.gate_hidden_size, -1)
        return self.lstm(x)[0]


class SamePadded(Module):
    def __init__(self, layer: spec.Conv) -> None:
        super().__init__()
        self.spec, self.conv = layer, _conv(layer, padding=0)

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        size = tuple(map(int, x.shape[2:]))  # under `trace` the shape is a tensor
        return self.conv(F.nn.pad(x, ((0, 0), (0, 0), *self.spec.windows(size).padding)))


def _count_to(length: int) -> Tensor:
    return Tensor(list(range(length)))  # a symbolic trace does not know the shape of F.arange


def _additive(visible: Tensor) -> Tensor:
    """0 or −inf. MegEngine would convert a boolean mask by `x[mask] = …`, which reads freed memory."""
    return F.log(visible.astype("float32"))


def _packed(*tensors: Tensor) -> Tensor:
    return F.concat([tensor.reshape(1, -1) for tensor in tensors], axis=1)


def _nd(name: str, axes: tuple[int, ...]) -> Any:
    return provided(M, f"{name}{len(axes)}d")


def _conv(c: spec.Conv, padding: int) -> M.Module:
    kernel = c.kernel if len(c.kernel) > 1 else c.kernel[0]
    return _nd("Conv", c.kernel)(c.inputs, c.outputs, kernel, c.stride, padding, c.dilation, c.groups, c.bias)


class BatchNorm(M.batchnorm._BatchNorm):  # type: ignore[misc]
    """What BatchNorm1d and BatchNorm2d share: they only add a check of the number of axes."""

    def __init__(self, layer: spec.BatchNorm) -> None:
        super().__init__(layer.features, layer.eps, momentum=1 - layer.momentum)  # it weights the old value
        self.train(not layer.frozen)  # `freeze` would stop the gain and bias from training too

    def _check_input_ndim(self, x: Tensor) -> None:
        pass


_AVERAGES = {True: "average", False: "average_count_exclude_padding"}

_LAYERS: dict[type, Callable[[Any], M.Module]] = {
    spec.Linear: lambda c: M.Linear(c.inputs, c.outputs, c.bias),
    spec.Conv: lambda c: SamePadded(c) if c.padding == "same" else _conv(c, c.padding),
    spec.ConvTranspose: lambda c: _nd("ConvTranspose", c.kernel)(
        c.inputs, c.outputs, c.kernel, c.stride, c.padding
    ),
    spec.Embedding: lambda c: M.Embedding(c.rows, c.width),
    spec.EmbeddingBags: Bags,
    spec.Positions: Positions,
    spec.Attention: Attention,
    spec.LSTM: LSTM,
    spec.BatchNorm: BatchNorm,
    spec.LayerNorm: lambda c: M.LayerNorm(c.features, c.eps),
    spec.GroupNorm: lambda c: M.GroupNorm(c.groups, c.features, c.eps),
    spec.MaxPool: lambda c: _nd("MaxPool", c.kernel)(c.kernel, c.stride, c.padding),
    spec.AvgPool: lambda c: _nd("AvgPool", c.kernel)(
        c.kernel, c.stride, c.padding, _AVERAGES[c.count_padding]
    ),
    spec.AdaptiveAvgPool: lambda c: _nd("AdaptiveAvgPool", c.size)(c.size),
    spec.ReLU: lambda _: M.ReLU(),
    spec.LeakyReLU: lambda c: M.LeakyReLU(c.slope),
    spec.GELU: lambda _: M.GELU(),
    spec.SiLU: lambda _: M.SiLU(),
    spec.Tanh: lambda _: M.Elemwise("tanh"),
    spec.Sigmoid: lambda _: M.Sigmoid(),
    spec.Flatten: lambda _: Flatten(),
    spec.Residual: Residual,
    spec.Unused: Unused,
}

# Where a parameter lives in its layer's module, if not under its canonical name.
_PATHS: dict[type, dict[str, str]] = {
    LSTM: {"weight_ih": "cell.weight_ih", "weight_hh": "cell.weight_hh", "bias": "cell.bias_ih"},
    Positions: {"weight": "table.weight"},
    SamePadded: {"weight": "conv.weight", "bias": "conv.bias"},
}


def build_network(model: spec.Model) -> tuple[Network, Tensors]:
    """The network, and its tensors by canonical name. Only their shapes differ, not their elements' order."""
    network = Network(model)
    named = {
        layer.name: (layer, module)
        for chain in network.modules()
        if isinstance(chain, Network | Bags)
        for layer, module in zip(chain.specs, chain.layers, strict=True)
        if hasattr(layer, "name")
    }
    tensors = {}
    for layer, module in named.values():
        if isinstance(layer, spec.Linear) and layer.tied_to:
            module.weight = named[layer.tied_to][1].weight
        paths = _PATHS.get(type(module), {})
        for role in roles(layer):
            if role != "num_batches_tracked":  # MegEngine counts no batches
                tensors[f"{layer.name}.{role}"] = attrgetter(paths.get(role, role))(module)
    return network, tensors
