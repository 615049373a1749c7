"""Recurrent layers, over (batch, length, width)."""

import numpy as np

from conformance.oracle.dense import project
from conformance.oracle.formula import formula
from conformance.oracle.ops import (
    add_bias,
    concat,
    rounded,
    sigmoid,
    split,
    tanh,
)
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import GRU, LSTM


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
