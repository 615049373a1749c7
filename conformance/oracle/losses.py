"""Losses. Each gives its terms, and the weight that their mean divides by."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.oracle.axes import log_sum_exp
from conformance.oracle.ctc import ctc
from conformance.oracle.formula import formula
from conformance.oracle.ops import (
    concat,
    exp,
    log,
    log_softmax,
    maximum,
    rounded,
    split,
    sqrt,
    uncancelled,
    where,
)
from conformance.oracle.tensor import Tensor
from conformance.spec import CTC, MSE, Array, BCEWithLogits, CrossEntropy, Huber, Loss, MultiMargin, Triplet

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


def multi_margin(loss: MultiMargin, x: Tensor, labels: Array) -> Terms:
    classes = x.shape[-1]
    one_hot = 1.0 * (labels[..., None] == np.arange(classes))
    # The label's gradient is a sum of equal terms, whose roundings all go one way.
    x = rounded(x, 0, 8 * classes)
    shortfall = _positive(rounded(loss.margin - (x * one_hot).sum(-1) + x)) * (1 - one_hot)
    weights = np.take(loss.class_weights or np.ones(classes), labels)[..., None]
    return uncancelled(hinge_terms(loss, shortfall, weights).sum(-1), classes), labels.size


@formula
def hinge_terms(loss: MultiMargin, shortfall: Tensor, weights: Array) -> Tensor:
    return (shortfall * shortfall if loss.squared else shortfall) * weights / shortfall.shape[-1]


def triplet(loss: Triplet, x: Tensor, target: Array) -> Terms:
    anchor, *others = split(rounded(x).reshape(len(target), -1), 3)
    near, far = (rounded(distance(rounded(anchor - other), loss.eps)) for other in others)
    return _positive(rounded(near - far + loss.margin)), len(target)


@formula
def distance(difference: Tensor, eps: float) -> Tensor:
    shifted = difference + eps
    return sqrt(uncancelled((shifted * shifted).sum(-1), difference.shape[-1]))


def _positive(x: Tensor) -> Tensor:
    return where(x > 0, x, 0)


_LOSSES: dict[type, Callable[[Any, Tensor, Array], Terms]] = {
    CrossEntropy: cross_entropy,
    MSE: mse,
    BCEWithLogits: bce_with_logits,
    Huber: huber,
    CTC: ctc,
    MultiMargin: multi_margin,
    Triplet: triplet,
}
