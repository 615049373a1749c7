"""The case's model, from mlx.nn."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn

from conformance import spec
from conformance.adapter import Unsupported

from ..layers import ON_IMAGES, array_names, tiling_window
from ..unsupported import translation_of
from .arrays import Tensors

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
                return _attend(layer, module, x, batch)
            case spec.LSTM():
                return module(x)[0]
        return module(x)


def _named_layers(model: spec.Model) -> Iterator[Any]:
    """Each layer or table that has a name."""
    for layer in spec.all_layers(model):
        if isinstance(layer, spec.EmbeddingBags):
            yield from layer.tables
        elif hasattr(layer, "name"):
            yield layer


def _attend(layer: spec.Attention, module: Module, x: mx.array, batch: Tensors) -> Any:
    mask: Any = "causal" if layer.causal else None
    if layer.padded:
        mask = batch["mask"][:, None, None, :]
        if layer.causal:  # the kernel takes a mask or the word, not both
            mask = mask & mx.tri(x.shape[1], x.shape[1], 0, mx.bool_)
    if not layer.rotary_base:
        return module(x, x, x, mask)
    # MultiHeadAttention has no place for RoPE, so this is how MLX's Llama example attends.
    size = layer.width // layer.heads
    rope = nn.RoPE(size, base=layer.rotary_base)
    q, k, v = (
        mx.unflatten(project(x), -1, (layer.heads, size)).swapaxes(1, 2)
        for project in (module.query_proj, module.key_proj, module.value_proj)
    )
    y = mx.fast.scaled_dot_product_attention(rope(q), rope(k), v, scale=size**-0.5, mask=mask)
    return module.out_proj(y.swapaxes(1, 2).flatten(2))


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
}
_REMEDIED: dict[type, Callable[[Any], Module]] = {
    spec.GroupNorm: lambda c: nn.GroupNorm(c.groups, c.features, c.eps, pytorch_compatible=True),
}
