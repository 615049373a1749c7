"""Attention and recurrent layers, over (batch, length, width)."""

import math

import numpy as np

from conformance.oracle.dense import linear, project
from conformance.oracle.formula import formula
from conformance.oracle.ops import (
    add_bias,
    concat,
    exp,
    log_softmax,
    product,
    rounded,
    sigmoid,
    split,
    tanh,
    where,
)
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import GRU, LSTM, Array, Attention

# A fused kernel makes a float32 product of three in TF32, which rounds as a sum of so many more terms does.
_FUSED_TERMS = 128


def attention(layer: Attention, x: Tensor, scope: Scope) -> Tensor:
    *inward, outward = layer.projections()
    q, k, v = (split_heads(linear(projection, x, scope), layer.heads) for projection in inward)
    if layer.rotary_base:
        q, k = rotate(q, layer.rotary_base), rotate(k, layer.rotary_base)
    length = x.shape[1]
    visible = causal_mask(length) if layer.causal else np.ones((length, length), bool)
    if layer.padded:
        visible = visible & scope.batch["mask"][:, None, None, :]
    scores = rounded(product(q, k.T), _FUSED_TERMS, _FUSED_TERMS) * score_scale(layer)
    scores = where(x.lift(visible), scores, -math.inf)
    weights = rounded(exp(log_softmax(scores)), length)
    return linear(outward, product(weights, v).swap(1, 2).reshape(*x.shape), scope)


@formula
def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.reshape(*x.shape[:2], heads, -1).swap(1, 2)


@formula
def score_scale(layer: Attention) -> float:
    return 1 / math.sqrt(layer.width // layer.heads)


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


def _driving_terms(layer: LSTM | GRU, x: Tensor, scope: Scope) -> list[Tensor]:
    """The input's part of the gates, per time step."""
    driven = add_bias(project(x, scope.param(layer.name, "weight_ih")), scope.param(layer.name, "bias"))
    return split(driven.reshape(x.shape[0], -1), x.shape[1])


def lstm(layer: LSTM, x: Tensor, scope: Scope) -> Tensor:
    h = c = x.lift(np.zeros((x.shape[0], layer.hidden)))
    outputs = []
    for driven in _driving_terms(layer, x, scope):
        h, c = lstm_cell(rounded(driven + project(h, scope.param(layer.name, "weight_hh"))), c)
        outputs.append(h)
    return concat(outputs, -1).reshape(*layer.output_shape(x.shape))


@formula
def lstm_cell(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = split(gates, 4)
    c = rounded(rounded(sigmoid(f)) * c + rounded(sigmoid(i)) * rounded(tanh(g)))
    return rounded(rounded(sigmoid(o)) * rounded(tanh(c))), c


def gru(layer: GRU, x: Tensor, scope: Scope) -> Tensor:
    h = x.lift(np.zeros((x.shape[0], layer.hidden)))
    outputs = []
    for driven in _driving_terms(layer, x, scope):
        h = gru_cell(driven, h, scope.param(layer.name, "weight_hh"))
        outputs.append(h)
    return concat(outputs, -1).reshape(*layer.output_shape(x.shape))


@formula
def gru_cell(driven: Tensor, h: Tensor, weight_hh: Tensor) -> Tensor:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = split(driven, 3), split(project(h, weight_hh), 3)
    r, z = rounded(sigmoid(x_r + h_r)), rounded(sigmoid(x_z + h_z))
    n = rounded(tanh(x_n + r * h_n))
    return rounded((1 - z) * n + z * h)
