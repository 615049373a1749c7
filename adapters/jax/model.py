"""The case's model, from flax.linen.

Parameters stay in one flat dictionary under the spec's names, and each module is applied to its own.
So a tied weight is one leaf, an LSTM's gates are one tensor to the optimizer, and nothing is initialised.
"""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from conformance import spec
from conformance.adapter import BadComponent, Unsupported

from ..layers import ON_IMAGES, array_names
from ..unsupported import translation_of
from . import fp8, pooling, sampling
from .attention import attend, attention, rotate
from .experts import experts
from .layouts import tables
from .scope import MARK, Scope, Tensors


def forward(model: spec.Model, x: Array, scope: Scope, *, remat: bool) -> Array:
    def run(layer: spec.Layer, x: Array, buffers: Tensors) -> tuple[Array, Tensors, Tensors, Tensors]:
        inner = replace(scope, buffers=dict(buffers), masks={}, penalties={})
        return _chain((layer,), x, inner), inner.buffers, inner.masks, inner.penalties

    for layer in model:
        x, *left = (jax.checkpoint(partial(run, layer)) if remat else partial(run, layer))(x, scope.buffers)
        for kept, new in zip((scope.buffers, scope.masks, scope.penalties), left, strict=True):
            kept.update(new)
    return x


def _chain(layers: spec.Model, x: Array, scope: Scope) -> Array:
    for layer in layers:
        is_own = scope.own(layer) and not isinstance(layer, spec.Attention)
        apply = _own_layer if is_own else translation_of(layer, _LAYERS)
        if isinstance(layer, ON_IMAGES):
            x = jnp.moveaxis(apply(layer, jnp.moveaxis(x, 1, -1), scope), -1, 1)
        else:
            x = apply(layer, x, scope)
    return x


def _own_layer(layer: Any, x: Array, scope: Scope) -> Array:
    component = scope.own(layer)
    assert component
    if not component.is_function or layer.buffer_shapes():
        raise BadComponent("in JAX a layer is a function whose first argument is x, and that has no buffers")
    if getattr(layer, "tied_to", None):
        raise Unsupported("the adapter ties no weight of a swapped-in layer")
    tensors = {role: scope.params[f"{layer.name}.{role}"] for role in array_names(layer)}
    with jax.named_scope(MARK):
        return jnp.asarray(component.as_layer(layer, tensors, dtype=scope.dtype)(x))


def _branches(layer: spec.Branches, x: Array, scope: Scope) -> Array:
    return translation_of(layer.join, _JOINS)(
        layer.join, [_chain(each, x, scope) for each in layer.branches], scope
    )


def _dropout(layer: spec.Dropout, x: Array, scope: Scope) -> Array:
    assert scope.key is not None
    module = nn.Dropout(layer.rate, range(1, x.ndim) if layer.whole_examples else (), deterministic=False)
    key = jax.random.fold_in(scope.key, zlib.crc32(layer.name.encode()))
    # A zero would not show whether it was kept, so a one stands in for it, with the same gradient.
    y: Any = module.apply({}, x + (x == 0), rngs={"dropout": key})
    scope.masks[layer.name] = y != 0
    return jnp.asarray(y - jax.lax.stop_gradient(y) * (x == 0))


def _learned(layer: spec.Learned, x: Array, scope: Scope) -> Array:
    return jnp.broadcast_to(scope.params[f"{layer.name}.weight"], layer.output_shape(x.shape)).astype(
        scope.dtype
    )


def _linear(layer: spec.Linear, x: Array, scope: Scope) -> Array:
    variables = scope.variables(layer.name, "kernel")
    if layer.tied_to:
        name = f"{layer.tied_to}.weight"
        shared = scope.params[name]
        variables["params"]["kernel"] = shared.T if name in tables(scope.model) else shared
    return scope.apply(nn.Dense(layer.outputs, layer.bias), variables, x)


def _conv(layer: spec.Conv, x: Array, scope: Scope) -> Array:
    module = nn.Conv(
        layer.outputs,
        layer.kernel,
        layer.stride,
        "SAME" if layer.padding == "same" else layer.padding,
        kernel_dilation=layer.dilation,
        feature_group_count=layer.groups,
        use_bias=layer.bias,
    )
    return scope.apply(module, scope.variables(layer.name, "kernel"), x)


def _conv_transpose(layer: spec.ConvTranspose, x: Array, scope: Scope) -> Array:
    # The spec's padding crops the output; Flax's pads the input.
    padding = [(size - 1 - layer.padding,) * 2 for size in layer.kernel]
    strides = (layer.stride,) * len(layer.kernel)
    variables = scope.variables(layer.name, "kernel")
    # The spec's weight is that of the convolution whose gradient this is; Flax's is the layer's own.
    kernel = jnp.flip(variables["params"]["kernel"], range(len(layer.kernel)))
    variables["params"]["kernel"] = kernel.swapaxes(-1, -2)
    return scope.apply(nn.ConvTranspose(layer.outputs, layer.kernel, strides, padding), variables, x)


def _look_up(name: str, ids: Array, scope: Scope) -> Array:
    rows, width = scope.params[f"{name}.weight"].shape
    return scope.apply(nn.Embed(rows, width), scope.variables(name, "embedding"), ids)


def _embedding(layer: spec.Embedding, ids: Array, scope: Scope) -> Array:
    if layer.sparse:
        raise Unsupported("flax.linen.Embed has no sparse gradients")
    if layer.padding_idx is not None or layer.scale_grad_by_freq:
        raise Unsupported("flax.linen.Embed has neither padding_idx nor scale_grad_by_freq")
    return _look_up(layer.name, ids, scope)


def _embedding_bags(layer: spec.EmbeddingBags, x: Array, scope: Scope) -> Array:
    """Flax has no bag layer; its users reduce a padded lookup under a mask."""

    def pooled(table: spec.Table) -> Array:
        if table.sparse or table.scale_grad_by_freq:
            raise Unsupported("flax.linen.Embed has neither sparse gradients nor scale_grad_by_freq")
        ids, lengths = scope.batch[f"{table.name}.ids"], scope.batch[f"{table.name}.lengths"][:, None]
        rows, present = _look_up(table.name, ids, scope), jnp.arange(table.longest) < lengths
        if table.padding_idx is not None:
            present &= ids != table.padding_idx
            lengths = present.sum(1, keepdims=True)
        if table.pooling == "max":
            return jnp.where(lengths > 0, jnp.where(present[..., None], rows, -jnp.inf).max(1), 0)
        if table.pooling == "weighted":
            rows *= scope.batch[f"{table.name}.weights"][..., None].astype(rows.dtype)
        total = rows.sum(1, where=present[..., None])
        return total / jnp.maximum(lengths, 1) if table.pooling == "mean" else total

    return jnp.concatenate([x, *map(pooled, layer.tables)], -1)


def _batch_norm(layer: spec.BatchNorm, x: Array, scope: Scope) -> Array:
    module = nn.BatchNorm(
        layer.frozen, momentum=1 - layer.momentum, epsilon=layer.eps, dtype=scope.dtype, **scope.norm_options
    )
    names = {role: f"{layer.name}.running_{role}" for role in ("mean", "var")}
    variables = scope.variables(layer.name, "scale")
    variables["batch_stats"] = {role: scope.buffers[name] for role, name in names.items()}
    real = scope.batch.get("real")
    mask = None if real is None else jnp.expand_dims(real, range(1, x.ndim))
    y, changed = module.apply(variables, x, mask=mask, mutable="batch_stats")
    scope.buffers.update({name: changed["batch_stats"][role] for role, name in names.items()})
    return jnp.asarray(y)


def _norm(kind: Callable[..., nn.Module], layer: Any, x: Array, scope: Scope, **options: Any) -> Array:
    module = kind(epsilon=layer.eps, **scope.norm_options, **options)
    return scope.apply(module, scope.variables(layer.name, "scale"), x)


def _recurrent(layer: spec.LSTM | spec.GRU, x: Array, scope: Scope) -> Array:
    """Flax keeps a Dense per gate and side, and each cell has its biases on a side of its own."""
    lstm = isinstance(layer, spec.LSTM)
    gates = "ifgo" if lstm else "rzn"
    sides = {
        "weight_ih": ("i", "kernel"),
        "weight_hh": ("h", "kernel"),
        "bias": ("h" if lstm else "i", "bias"),
    }
    params: dict[str, Tensors] = {side + gate: {} for side in "ih" for gate in gates}
    for role, (side, leaf) in sides.items():
        parts = jnp.split(scope.params[f"{layer.name}.{role}"], len(gates), -1)
        for gate, part in zip(gates, parts, strict=True):
            params[side + gate][leaf] = part
    if not lstm:
        params["hn"]["bias"] = jnp.zeros_like(params["in"]["bias"])  # the spec has one bias
    cell = (nn.LSTMCell if lstm else nn.GRUCell)(layer.hidden, dtype=scope.dtype)
    # Made from x, so that under shard_map it differs by device as later carries do.
    zeros = jnp.zeros_like(x, scope.dtype, shape=(len(x), layer.hidden))
    output: Any = nn.RNN(cell).apply(
        {"params": {"cell": params}}, x, initial_carry=(zeros, zeros) if lstm else zeros
    )
    return jnp.asarray(output)


_JOINS: dict[type, Callable[[Any, list[Array], Scope], Array]] = {
    spec.Add: lambda _, parts, __: reduce(jnp.add, parts),
    spec.Multiply: lambda _, parts, __: reduce(jnp.multiply, parts),
    spec.Concat: lambda join, parts, _: jnp.concatenate(parts, join.axis),
    spec.Attend: attend,
    spec.GridSample: sampling.grid_sample,
}
_LAYERS: dict[type, Callable[[Any, Array, Scope], Array]] = {
    spec.Linear: _linear,
    spec.Fp8Linear: fp8.linear,
    spec.Conv: _conv,
    spec.ConvTranspose: _conv_transpose,
    spec.Embedding: _embedding,
    spec.EmbeddingBags: _embedding_bags,
    spec.Positions: lambda layer, x, scope: x + _look_up(layer.name, jnp.arange(layer.length), scope),
    spec.Learned: _learned,
    spec.Attention: attention,
    spec.Rotary: lambda layer, x, _: rotate(x, layer.base),
    spec.Experts: experts,
    spec.LSTM: _recurrent,
    spec.GRU: _recurrent,
    spec.BatchNorm: _batch_norm,
    spec.LayerNorm: partial(_norm, nn.LayerNorm),
    spec.RMSNorm: partial(_norm, nn.RMSNorm),
    spec.GroupNorm: lambda layer, x, scope: _norm(nn.GroupNorm, layer, x, scope, num_groups=layer.groups),
    spec.MaxPool: lambda layer, x, _: pooling.max_pool(layer, x),
    spec.AvgPool: lambda layer, x, _: pooling.avg_pool(layer, x),
    spec.AdaptiveAvgPool: lambda layer, x, _: pooling.adaptive_pool(layer, x),
    spec.AdaptiveMaxPool: lambda layer, x, _: pooling.adaptive_pool(layer, x),
    spec.Resize: sampling.resize,
    spec.ReLU: lambda _, x, __: nn.relu(x),
    spec.LeakyReLU: lambda layer, x, _: nn.leaky_relu(x, layer.slope),
    spec.GELU: lambda layer, x, _: nn.gelu(x, approximate=layer.tanh),
    spec.SiLU: lambda _, x, __: nn.silu(x),
    spec.Tanh: lambda _, x, __: nn.tanh(x),
    spec.Sigmoid: lambda _, x, __: nn.sigmoid(x),
    spec.Scale: lambda layer, x, _: x * layer.factor,
    spec.SoftCap: lambda layer, x, _: layer.cap * nn.tanh(x / layer.cap),
    spec.Dropout: _dropout,
    spec.Flatten: lambda _, x, __: x.reshape(len(x), -1),
    spec.Reshape: lambda layer, x, _: x.reshape(layer.output_shape(x.shape)),
    spec.Transpose: lambda layer, x, _: x.swapaxes(layer.first, layer.second),
    spec.Slice: lambda layer, x, _: jax.lax.slice_in_dim(x, layer.start, layer.stop, axis=layer.axis),
    spec.Gather: lambda layer, x, _: jnp.take(x, jnp.array(layer.indices), layer.axis),
    spec.Scatter: sampling.scatter,
    spec.Mean: lambda layer, x, _: x.mean(layer.axis),
    spec.Sum: lambda layer, x, _: x.sum(layer.axis),
    spec.Branches: _branches,
    spec.Shared: lambda layer, x, scope: _chain(layer.body, x, scope),
    spec.Residual: lambda layer, x, scope: _chain(layer.body, x, scope) + _chain(layer.shortcut, x, scope),
    spec.Unused: lambda _, x, __: x,
}
