"""Attention: Flax's whole layer, and `jax.nn.dot_product_attention` on its own."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from conformance import spec

from .scope import MARK, Scope, Tensors


def attend(join: spec.Attend, parts: list[Array], scope: Scope) -> Array:
    query, key, value = (x.astype(scope.dtype) for x in parts)
    mask = scope.batch["mask"][:, None, None, :] if join.padded else None
    if join.packed:
        mask = nn.make_attention_mask(
            scope.batch["documents"], scope.batch["documents"], jnp.equal, dtype=bool
        )
    if join.soft_cap or scope.remedied:
        key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], 2) for x in (key, value))
        kernel = partial(_capped, join.soft_cap) if join.soft_cap else nn.dot_product_attention
        y = kernel(query, key, value, mask=_visible(join, query.shape[1], mask))
    else:
        y = jax.nn.dot_product_attention(
            query,
            key,
            value,
            mask=mask,
            is_causal=join.causal,
            local_window_size=join.window - 1 if join.window else None,
        )
    return jnp.reshape(y, (*y.shape[:2], -1))


def _visible(join: spec.Attend, length: int, mask: Array | None) -> Array:
    behind = jnp.arange(length)[:, None] - jnp.arange(length)
    visible = (abs(behind) < (join.window or length)) & ((behind >= 0) | (not join.causal))
    return visible if mask is None else visible & mask


def _capped(cap: float, query: Array, key: Array, value: Array, mask: Array) -> Array:
    """No attention of JAX or Flax takes a cap, so Gemma's users write this out."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(cap * nn.tanh(scores / cap), where=mask), value)


def attention(layer: spec.Attention, x: Array, scope: Scope) -> Array:
    def projection(role: str, kernel: tuple[int, ...], bias: tuple[int, ...]) -> Tensors:
        flat = scope.variables(f"{layer.name}.{role}", "kernel")["params"]
        return {"kernel": flat["kernel"].reshape(kernel), "bias": flat["bias"].reshape(bias)}

    heads = (layer.heads, layer.width // layer.heads)
    params = {role: projection(role, (layer.width, *heads), heads) for role in ("query", "key", "value")}
    params["out"] = projection("out", (*heads, layer.width), (layer.width,))
    positions = jnp.ones(x.shape[:2], bool)
    padding = nn.make_attention_mask(positions, scope.batch["mask"], dtype=bool) if layer.padded else None

    def kernel(query: Array, key: Array, value: Array) -> Array:
        if layer.rotary_base:
            query, key = rotate(query, layer.rotary_base), rotate(key, layer.rotary_base)
        if component := scope.own(layer):
            function = component.bound(layer, 3, ("rotary_base",), padded=padding)
            return jnp.asarray(jax.named_scope(MARK)(function)(query, key, value))
        if scope.on_cudnn:
            return jax.nn.dot_product_attention(
                query, key, value, mask=padding, is_causal=layer.causal, implementation="cudnn"
            )
        mask = nn.combine_masks(nn.make_causal_mask(positions) if layer.causal else None, padding)
        return jnp.asarray(nn.dot_product_attention(query, key, value, mask=mask, dtype=scope.dtype))

    return scope.apply(
        nn.MultiHeadDotProductAttention(layer.heads, attention_fn=kernel), {"params": params}, x
    )


def rotate(x: Array, base: float) -> Array:
    """Flax has no rotary layer; its users multiply by complex numbers of length one."""
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(length), base ** -(jnp.arange(half) / half))[:, None]
    turned = jax.lax.complex(*jnp.split(x.astype(float), 2, -1)) * jnp.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], -1).astype(x.dtype)
