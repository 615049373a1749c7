"""Attention. Inside, heads come before positions: (batch, heads, length, size)."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.oracle.arithmetic import Value
from conformance.oracle.dense import linear, soft_cap
from conformance.oracle.formula import formula
from conformance.oracle.ops import concat, gather, product, rounded, softmax, split, where
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import Array, Arrays, Attend, Attention, Rotary

# A fused kernel makes a float32 product of three in TF32, which rounds as a sum of so many more terms does.
_FUSED_TERMS = 128


def attention(layer: Attention, x: Tensor, scope: Scope) -> Tensor:
    *inward, outward = layer.projections()
    q, k, v = (split_heads(linear(projection, x, scope), layer.heads) for projection in inward)
    if layer.rotary_base:
        q, k = rotate(q, layer.rotary_base), rotate(k, layer.rotary_base)
    return linear(outward, _attended(Attend(layer.causal, padded=layer.padded), q, k, v, scope.batch), scope)


def attend(join: Attend, parts: Sequence[Tensor], scope: Scope) -> Tensor:
    q, k, v = (x.swap(1, 2) for x in parts)
    if (heads := q.shape[1]) > k.shape[1]:
        served_by = key_heads(heads, k.shape[1])
        k, v = (gather(rounded(x, 0, heads // x.shape[1]).swap(1, -1), served_by).swap(1, -1) for x in (k, v))
    return _attended(join, q, k, v, scope.batch)


def rotary(layer: Rotary, x: Tensor) -> Tensor:
    return rotate(x.swap(1, 2), layer.base).swap(1, 2)


def _attended(join: Attend, q: Tensor, k: Tensor, v: Tensor, batch: Arrays) -> Tensor:
    examples, heads, length, size = q.shape
    scale = score_scale(heads, size)
    drift = _recomputed(q, k, scale)
    scaled = rounded(product(q, k.T), _FUSED_TERMS, _FUSED_TERMS) * scale
    scores = scaled.derive(scaled.value, (scaled, lambda g: g * drift))
    weights = attention_weights(join, scores, q.lift(_visible(join, length, batch)))
    mixed = product(weights.derive(weights.value * drift, (weights, lambda g: g)), v)
    # A fused kernel takes each row's mean gradient from the rounded output, so that it cancels less well.
    slip = mixed.arithmetic.rounded(mixed.value, length) - mixed.value  # zero in exact arithmetic
    leak = (scores, lambda g: weights.value * mixed.xp.sum(g * slip, axis=-1, keepdims=True))
    return mixed.derive(mixed.value, (mixed, lambda g: g), leak).swap(1, 2).reshape(examples, length, -1)


@formula
def attention_weights(join: Attend, scores: Tensor, visible: Tensor) -> Tensor:
    capped = soft_cap(scores, join.soft_cap) if join.soft_cap else scores
    return softmax(where(visible, capped, -math.inf))


def _recomputed(q: Tensor, k: Tensor, scale: float) -> Value:
    """A factor for each weight, 1 in exact arithmetic.

    A fused kernel's backward pass works the scores out anew, against the old logsumexp. So a row no longer
    sums to 1, by a rounding of the scores' terms, which may have cancelled.
    """
    queries, keys = (q.xp.linalg.vector_norm(x.value, axis=-1) for x in (q, k))
    size = scale * queries[..., None] * keys[..., None, :]
    return q.xp.exp(q.arithmetic.in_accumulator(size) - size)


def _visible(join: Attend, length: int, batch: Arrays) -> Array:
    """Which keys each query sees."""
    visible = causal_mask(length) if join.causal else np.ones((length, length), bool)
    if join.window:
        visible = visible & (abs(np.arange(length) - np.arange(length)[:, None]) < join.window)
    if join.padded:
        visible = visible & batch["mask"][:, None, None, :]
    if join.packed:
        visible = visible & same_document(batch["documents"])[:, None]
    return visible


@formula
def same_document(documents: Array) -> Array:
    return np.asarray(documents[:, :, None] == documents[:, None, :])


@formula
def key_heads(queries: int, keys: int) -> Array:
    """For each head of the queries, that of the keys and values which serves it."""
    return np.arange(queries) // (queries // keys)


@formula
def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.reshape(*x.shape[:2], heads, -1).swap(1, 2)


@formula
def score_scale(heads: int, size: int) -> float:
    return 1 / math.sqrt(size)


@formula
def causal_mask(length: int) -> Array:
    return np.tri(length, dtype=bool)


@formula
def rotate(x: Tensor, base: float) -> Tensor:
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = np.arange(length)[:, None] * base ** -(np.arange(half) / half)
    cos, sin = rounded(x.lift(np.cos(angles))), rounded(x.lift(np.sin(angles)))
    first, second = split(x, 2)
    return rounded(concat([first * cos - second * sin, second * cos + first * sin], -1))
