"""Faults of losses."""

import numpy as np

from conformance import spec
from conformance.faults.fault import Fault, setting
from conformance.oracle import losses
from conformance.oracle.losses import Terms
from conformance.oracle.ops import exp, log, log_softmax, maximum, rounded, sigmoid
from conformance.oracle.tensor import Tensor
from conformance.spec import Array


def _summed(loss: spec.Loss, output: Tensor, target: Array) -> Terms:
    mean, weight = losses.mean_loss.original(loss, output, target)
    return mean * weight, weight


def _mean_over_ignored_too(loss: spec.CrossEntropy, logits: Tensor, labels: Array) -> Terms:
    return losses.cross_entropy.original(loss, logits, labels)[0], labels.size


def _mean_over_labels(loss: spec.CrossEntropy, logits: Tensor, labels: Array) -> Terms:
    return losses.cross_entropy.original(loss, logits, labels)[0], int(np.sum(labels != loss.ignore_index))


def _ignored_as_index(loss: spec.CrossEntropy, logits: Tensor, labels: Array) -> Terms:
    return losses.cross_entropy.original(loss, logits, np.clip(labels, 0, None))


def _softmax_twice(loss: spec.CrossEntropy, logits: Tensor, labels: Array) -> Terms:
    return losses.cross_entropy.original(loss, rounded(exp(log_softmax(logits))), labels)


def _half_squared(loss: spec.MSE, output: Tensor, target: Array) -> Terms:
    terms, weight = losses.mse.original(loss, output, target)
    return terms / 2, weight


def _mean_over_examples(loss: spec.MSE, output: Tensor, target: Array) -> Terms:
    return losses.mse.original(loss, output, target)[0], len(target)


def _clamped_probabilities(_: spec.BCEWithLogits, x: Tensor, target: Array) -> Terms:
    log_p, log_q = (rounded(log(maximum(sigmoid(logit), 1e-7))) for logit in (x, -x))
    return -(log_p * target + log_q * (1 - target)), target.size


def _smooth_l1(loss: spec.Huber, output: Tensor, target: Array) -> Terms:
    terms, weight = losses.huber.original(loss, output, target)
    return terms / loss.delta, weight


FAULTS = {
    "loss-summed": Fault("the loss is a sum, not a mean", {losses.mean_loss: _summed}),
    "mean-over-ignored-labels": Fault(
        "the loss's mean counts ignored labels too",
        {losses.cross_entropy: _mean_over_ignored_too},
        when="crossentropy.ignore_index",
    ),
    "ignored-labels-trained": Fault(
        "an ignored label is clamped to class 0 and trained on",
        {losses.cross_entropy: _ignored_as_index},
        when="crossentropy.ignore_index",
    ),
    "weighted-mean-over-labels": Fault(
        "a class-weighted loss divides by the number of labels, not their summed weights",
        {losses.cross_entropy: _mean_over_labels},
        when="crossentropy.class_weights",
    ),
    "class-weights-dropped": Fault(
        "class weights have no effect", change=setting(spec.CrossEntropy, class_weights=None)
    ),
    "softmax-twice": Fault(
        "cross-entropy is given probabilities, not logits", {losses.cross_entropy: _softmax_twice}
    ),
    "smoothing-over-wrong-classes": Fault(
        "label smoothing spreads over the wrong classes only",
        {losses.smooth: lambda hot, amount: np.where(hot, 1 - amount, amount / (hot.shape[-1] - 1))},
        when="crossentropy.label_smoothing",
    ),
    "mse-halved": Fault("the squared error is halved (Optax's l2_loss)", {losses.mse: _half_squared}),
    "mse-summed-over-features": Fault(
        "the squared error is averaged over examples only", {losses.mse: _mean_over_examples}
    ),
    "bce-clamped-probabilities": Fault(
        "binary cross-entropy takes the logarithm of probabilities clamped at 1e-7",
        {losses.bce_with_logits: _clamped_probabilities},
    ),
    "huber-as-smooth-l1": Fault(
        "Huber loss is divided by delta, as smooth L1 is", {losses.huber: _smooth_l1}
    ),
}
