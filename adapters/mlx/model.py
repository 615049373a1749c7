"""The case's model, from mlx.nn."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import mlx.core as mx
import mlx.nn

from conformance import spec
from conformance.adapter import Unsupported

from ..graphs import slice_index
from ..layers import ON_IMAGES, array_names, tiling_window
from ..unsupported import translation_of
from .arrays import Tensors
from .attention import attend, mask_of
from .experts import build_experts, through_experts

nn: Any = mlx.nn  # it exports its layers in a way that a type checker cannot follow
Module = Any

# MLX's names for a layer's arrays, where they are not the spec's.
_ARRAY_NAMES: dict[type, dict[str, str]] = {
    spec.LSTM: {"weight_ih": "Wx", "weight_hh": "Wh"},
    spec.GRU: {"weight_ih": "Wx", "weight_hh": "Wh", "bias": "b"},
    spec.Attention: {
        f"{projection}.{role}": f"{projection}_proj.{role}"
        for projection in ("query", "key", "value", "out")
        for role in ("weight", "bias")
    },
}


class Network:
    """A module that holds every layer with weights, and the way through them."""

    def __init__(self, model: spec.Model, *, remedied: bool) -> None:
        self.model = model
        makers = _LAYERS | _REMEDIED if remedied else _LAYERS
        self.module: Module = nn.Module()
        self.layers: dict[str, Module] = {}
        self.paths: dict[str, str] = {}  # in the module, of each parameter and buffer
        self.masks: Tensors = {}  # of the last forward pass, as are the terms that it adds to the loss
        self.penalties: list[mx.array] = []
        for index, layer in enumerate(_named_layers(model)):
            self.layers[layer.name] = self.module[f"layer{index}"] = translation_of(layer, makers)(layer)
            keys = _ARRAY_NAMES.get(type(layer), {})
            for role in array_names(layer):
                if role != "num_batches_tracked":  # MLX counts no batches
                    self.paths[f"{layer.name}.{role}"] = f"layer{index}.{keys.get(role, role)}"

    def freeze(self, name: str) -> None:
        owner, _, key = self.paths[name].rpartition(".")
        dict(self.module.named_modules())[owner].freeze(keys=key, recurse=False, strict=True)

    def __call__(self, batch: Tensors) -> mx.array:
        self.masks, self.penalties = {}, []
        return self._chain(self.model, batch["input"], batch)

    def _chain(self, model: spec.Model, x: mx.array, batch: Tensors) -> mx.array:
        for layer in model:
            if isinstance(layer, ON_IMAGES):
                x = mx.moveaxis(self._apply(layer, mx.moveaxis(x, 1, -1), batch), -1, 1)
            else:
                x = self._apply(layer, x, batch)
        return x

    def _apply(self, layer: Any, x: mx.array, batch: Tensors) -> Any:
        module = self.layers.get(getattr(layer, "name", ""))
        match layer:
            case spec.Residual(body, shortcut):
                return self._chain(body, x, batch) + self._chain(shortcut, x, batch)
            case spec.Branches(branches, join):
                parts = [self._chain(branch, x, batch) for branch in branches]
                return translation_of(join, _JOINS)(join, parts, batch)
            case spec.Shared(body):
                return self._chain(body, x, batch)
            case spec.Dropout():
                y, self.masks[layer.name] = _dropped(layer, x)
                return y
            case spec.Unused():
                return x
            case spec.Flatten():
                return x.flatten(1)
            case spec.AdaptiveAvgPool():
                window = tiling_window(layer, x.shape[1:-1], "MLX")
                return _nd("AvgPool", window)(window)(x)
            case spec.EmbeddingBags(tables):
                return mx.concatenate([x, *(_bags(t, self.layers[t.name], batch) for t in tables)], 1)
            case _ if module is None:
                return translation_of(layer, _LAYERS)(layer)(x)
            case spec.Linear(tied_to=str(owner)):
                y = nn.Embedding.as_linear(self.layers[owner], x)
                return y + module.bias if layer.bias else y
            case spec.Conv(padding="same"):  # MLX's layers pad evenly
                return module(mx.pad(x, [(0, 0), *layer.windows(x.shape[1:-1]).padding, (0, 0)]))
            case spec.BatchNorm() if x.ndim > 4:  # MLX's takes no more axes
                return module(x.flatten(1, -2)).reshape(x.shape)
            case spec.Positions():
                return x + module(mx.arange(layer.length))
            case spec.Attention():
                return _attention(layer, module, x, batch)
            case spec.Learned(_, shape):
                return mx.broadcast_to(module.weight, (len(x), *shape))
            case spec.Experts():
                y, penalty = through_experts(layer, module, x)
                self.penalties += [penalty] if layer.balance else []
                return y
            case spec.LSTM():
                return module(x)[0]
        return module(x)


def _named_layers(model: spec.Model) -> Iterator[Any]:
    """Each layer or table that has a module, once however often it is shared."""
    for layer in dict.fromkeys(spec.all_layers(model)):
        if isinstance(layer, spec.EmbeddingBags):
            yield from layer.tables
        elif hasattr(layer, "name") and not isinstance(layer, spec.Dropout):
            yield layer


def _attention(layer: spec.Attention, module: Module, x: mx.array, batch: Tensors) -> Any:
    join = spec.Attend(layer.causal, padded=layer.padded)
    if not layer.rotary_base:
        return module(x, x, x, mask_of(join, x.shape[1], batch))
    # MultiHeadAttention has no place for RoPE, so this is how MLX's Llama example attends.
    q, k, v = (
        mx.unflatten(project(x), -1, (layer.heads, -1))
        for project in (module.query_proj, module.key_proj, module.value_proj)
    )
    q, k = (_rotated(each, layer.rotary_base) for each in (q, k))
    return module.out_proj(attend(join, [q, k, v], batch))


def _rotated(x: mx.array, base: float) -> Any:
    return nn.RoPE(x.shape[-1], base=base)(x.swapaxes(1, 2)).swapaxes(1, 2)


def _dropped(layer: spec.Dropout, x: mx.array) -> tuple[mx.array, mx.array]:
    """And the mask. A zero would not show whether it was kept, so a one stands in, with the same gradient."""
    is_zero = mx.equal(x, 0)
    if layer.whole_examples:  # each is an image of one channel
        y = nn.Dropout2d(layer.rate)((x + is_zero).reshape(len(x), -1, 1, 1)).reshape(x.shape)
    else:
        y = nn.Dropout(layer.rate)(x + is_zero)
    return y - mx.stop_gradient(y) * is_zero, y != 0


def _bags(table: spec.Table, embedding: Module, batch: Tensors) -> mx.array:
    rows: mx.array = embedding(batch[f"{table.name}.ids"])
    lengths = batch[f"{table.name}.lengths"][:, None]
    if table.pooling == "weighted":
        rows = rows * batch[f"{table.name}.weights"][..., None]
    sums = (rows * (mx.arange(table.longest) < lengths)[..., None]).sum(1)
    return sums / mx.maximum(lengths, 1) if table.pooling == "mean" else sums


def _nd(name: str, axes: tuple[int, ...]) -> Any:
    return getattr(nn, f"{name}{len(axes)}d")


def _window(kernel: tuple[int, ...]) -> int | tuple[int, ...]:
    return kernel if len(kernel) > 1 else kernel[0]


def _linear(c: spec.Linear) -> Module:
    module = nn.Linear(c.inputs, c.outputs, c.bias)
    if c.tied_to:
        del module.weight
    return module


def _learned(c: spec.Learned) -> Module:
    module = nn.Module()
    module.weight = mx.zeros(c.shape)
    return module


def _conv(c: spec.Conv) -> Module:
    if c.groups > 1 and len(c.kernel) > 2:
        raise Unsupported("mlx.nn.Conv3d has no groups")
    padding, groups = 0 if c.padding == "same" else c.padding, {"groups": c.groups} if c.groups > 1 else {}
    return _nd("Conv", c.kernel)(
        c.inputs, c.outputs, _window(c.kernel), c.stride, padding, c.dilation, bias=c.bias, **groups
    )


def _avg_pool(c: spec.AvgPool) -> Module:
    if c.padding and not c.count_padding:
        raise Unsupported("MLX's average pooling always counts its padding")
    return _nd("AvgPool", c.kernel)(c.kernel, c.stride, c.padding)


def _gru(c: spec.GRU) -> Module:
    module = nn.GRU(c.inputs, c.hidden)
    module.bhn = mx.zeros(c.hidden)  # the spec has one bias
    return module.freeze(keys="bhn", strict=True)


_LAYERS: dict[type, Callable[[Any], Module]] = {
    spec.Linear: _linear,
    spec.Conv: _conv,
    spec.ConvTranspose: lambda c: _nd("ConvTranspose", c.kernel)(
        c.inputs, c.outputs, _window(c.kernel), c.stride, c.padding
    ),
    spec.Embedding: lambda c: nn.Embedding(c.rows, c.width),
    spec.Table: lambda c: nn.Embedding(c.rows, c.width),
    spec.Positions: lambda c: nn.Embedding(c.length, c.width),
    spec.Attention: lambda c: nn.MultiHeadAttention(c.width, c.heads, bias=True),
    spec.Learned: _learned,
    spec.Rotary: lambda c: lambda x: _rotated(x, c.base),
    spec.Experts: build_experts,
    spec.LSTM: lambda c: nn.LSTM(c.inputs, c.hidden),
    spec.GRU: _gru,
    spec.BatchNorm: lambda c: nn.BatchNorm(c.features, c.eps, c.momentum).train(not c.frozen),
    spec.LayerNorm: lambda c: nn.LayerNorm(c.features, c.eps),
    spec.RMSNorm: lambda c: nn.RMSNorm(c.features, c.eps),
    spec.GroupNorm: lambda c: nn.GroupNorm(c.groups, c.features, c.eps),
    spec.MaxPool: lambda c: _nd("MaxPool", c.kernel)(c.kernel, c.stride, c.padding),
    spec.AvgPool: _avg_pool,
    spec.ReLU: lambda _: nn.ReLU(),
    spec.LeakyReLU: lambda c: nn.LeakyReLU(c.slope),
    spec.GELU: lambda c: nn.GELU("tanh" if c.tanh else "none"),
    spec.SiLU: lambda _: nn.SiLU(),
    spec.Tanh: lambda _: nn.Tanh(),
    spec.Sigmoid: lambda _: nn.Sigmoid(),
    spec.Scale: lambda c: lambda x: x * c.factor,
    spec.SoftCap: lambda c: lambda x: c.cap * mx.tanh(x / c.cap),
    spec.Reshape: lambda c: lambda x: x.reshape(*x.shape[: c.axis], *c.shape),
    spec.Transpose: lambda c: lambda x: x.swapaxes(c.first, c.second),
    spec.Slice: lambda c: lambda x: x[slice_index(c, x.ndim)],
    spec.Mean: lambda c: lambda x: x.mean(c.axis),
    spec.Sum: lambda c: lambda x: x.sum(c.axis),
}
_JOINS: dict[type, Callable[[Any, list[mx.array], Tensors], mx.array]] = {
    spec.Add: lambda _, parts, __: reduce(mx.add, parts),
    spec.Multiply: lambda _, parts, __: reduce(mx.multiply, parts),
    spec.Concat: lambda c, parts, _: mx.concatenate(parts, c.axis),
    spec.Attend: attend,
}
_REMEDIED: dict[type, Callable[[Any], Module]] = {
    spec.GroupNorm: lambda c: nn.GroupNorm(c.groups, c.features, c.eps, pytorch_compatible=True),
}
