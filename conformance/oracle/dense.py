"""Linear layers, embeddings and activations."""

import math

import numpy as np

from conformance.oracle.formula import formula
from conformance.oracle.ops import (
    add_bias,
    erf,
    gather,
    product,
    rounded,
    sigmoid,
    tanh,
    where,
)
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import (
    GELU,
    Array,
    LeakyReLU,
    Learned,
    Linear,
    Positions,
    Table,
)


def linear(layer: Linear, x: Tensor, scope: Scope) -> Tensor:
    weight = tied(scope.param(layer.tied_to)) if layer.tied_to else scope.param(layer.name)
    y = project(x, weight)
    return rounded(add_bias(y, scope.param(layer.name, "bias"))) if layer.bias else y


@formula
def project(x: Tensor, weight: Tensor) -> Tensor:
    return product(x.reshape(-1, x.shape[-1]), weight.T).reshape(*x.shape[:-1], -1)


@formula
def tied(weight: Tensor) -> Tensor:
    return weight


@formula
def lookup(table: Tensor, ids: Array) -> Tensor:
    columns = gather(rounded(table, 0, ids.size).T, ids.ravel())
    return columns.T.reshape(*ids.shape, -1)


@formula
def bag_mean(table: Table, sums: Tensor, lengths: Array) -> Tensor:
    return sums / np.maximum(lengths, 1)


def positions(layer: Positions, x: Tensor, scope: Scope) -> Tensor:
    return rounded(add_bias(x, scope.param(layer.name)))


def learned(layer: Learned, x: Tensor, scope: Scope) -> Tensor:
    return rounded(add_bias(x.lift(np.zeros(layer.output_shape(x.shape))), scope.param(layer.name)))


@formula
def flatten(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], -1)


@formula
def relu(x: Tensor) -> Tensor:
    return where(x > 0, x, 0)


@formula
def leaky_relu(layer: LeakyReLU, x: Tensor) -> Tensor:
    return where(x > 0, x, rounded(layer.slope * x))


def gelu(layer: GELU, x: Tensor) -> Tensor:
    gate = _approximate_erf(x) if layer.tanh else erf(x / math.sqrt(2))
    return rounded(x / 2 * (1 + rounded(gate)))


def _approximate_erf(x: Tensor) -> Tensor:
    return tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


@formula
def silu(x: Tensor) -> Tensor:
    return rounded(x * sigmoid(x))


@formula
def soft_cap(x: Tensor, cap: float) -> Tensor:
    return rounded(cap * rounded(tanh(rounded(x / cap))))
