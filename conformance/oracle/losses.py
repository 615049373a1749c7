"""Losses. Each gives its terms, and the weight that their mean divides by."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.oracle.formula import formula
from conformance.oracle.ops import (
    concat,
    exp,
    largest,
    log,
    log_softmax,
    maximum,
    rounded,
    uncancelled,
    where,
)
from conformance.oracle.tensor import Tensor
from conformance.spec import MSE, Array, BCEWithLogits, CrossEntropy, Huber, Loss

Terms = tuple[Tensor, float]


@formula
def mean_loss(loss: Loss, output: Tensor, target: Array) -> Terms:
    terms, weight = _LOSSES[type(loss)](loss, output, target)
    return rounded(terms.sum() / weight, target.size), weight


@formula
def cross_entropy(loss: CrossEntropy, logits: Tensor, labels: Array) -> Terms:
    classes = logits.shape[-1]
    class_weights = np.asarray(loss.class_weights or np.ones(classes))
    one_hot = labels[..., None] == np.arange(classes)
    counted = (labels != loss.ignore_index)[..., None]
    wanted = smooth(one_hot, loss.label_smoothing) * class_weights * counted
    log_p = rounded(log_softmax(logits), classes)
    terms = -(log_p * wanted)
    if loss.z_loss:
        terms = concat([terms, loss.z_loss * z_terms(logits, counted)], -1)
    return terms, float((one_hot * class_weights * counted).sum())


@formula
def z_terms(logits: Tensor, counted: Array) -> Tensor:
    log_z = log_sum_exp(logits)
    return log_z * log_z * counted.astype(float)


def log_sum_exp(x: Tensor) -> Tensor:
    peak, terms = largest(x, -1), x.shape[-1]
    total = rounded(peak + log(uncancelled(exp(x - peak).sum(-1), terms)))
    # Frameworks take the derivative, exp(x − total), from the rounded total.
    slope = x.xp.exp(x.value - total.value)
    return x.derive(total.value, (x, lambda g: x.arithmetic.rounded(g * slope, 0)))


@formula
def smooth(one_hot: Array, amount: float) -> Array:
    return np.asarray((1 - amount) * one_hot + amount / one_hot.shape[-1])


@formula
def mse(_: MSE, output: Tensor, target: Array) -> Terms:
    error = rounded(output - target)
    return error * error, target.size


@formula
def bce_with_logits(_: BCEWithLogits, x: Tensor, target: Array) -> Terms:
    peak = maximum(x, 0).detach()
    softplus = peak + log(exp(-peak) + exp(x - peak))
    return rounded(softplus) - rounded(x * target), target.size


@formula
def huber(loss: Huber, output: Tensor, target: Array) -> Terms:
    error = abs(rounded(output - target))
    return where(error < loss.delta, error * error / 2, loss.delta * (error - loss.delta / 2)), target.size


_LOSSES: dict[type, Callable[[Any, Tensor, Array], Terms]] = {
    CrossEntropy: cross_entropy,
    MSE: mse,
    BCEWithLogits: bce_with_logits,
    Huber: huber,
}
