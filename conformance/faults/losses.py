"""Faults of losses."""

import numpy as np

from conformance import spec
from conformance.faults.fault import Fault, setting
from conformance.faults.layers import with_gradient_of
from conformance.oracle import ctc, losses
from conformance.oracle.axes import log_sum_exp
from conformance.oracle.losses import Terms
from conformance.oracle.ops import (
    exp,
    first_largest,
    largest,
    log,
    log_softmax,
    maximum,
    rounded,
    sigmoid,
    sqrt,
    uncancelled,
    where,
)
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


def _peaks_squeezed(loss: spec.CrossEntropy, logits: Tensor, labels: Array) -> Terms:
    """Each term holds its row's largest logit. Without their axes of length 1, those meet other rows."""
    terms, weight = losses.cross_entropy.original(loss, logits, labels)
    squeezed = tuple(n for n in labels.shape if n != 1)
    pairs = list(zip(squeezed[::-1], labels.shape[::-1], strict=False))
    if all(a == b for a, b in pairs) or any(b not in (1, a) for a, b in pairs):
        return terms, weight  # they still line up, or cannot be added at all
    peaks = largest(logits, -1)
    shift = rounded(peaks.reshape(*squeezed, 1)) - rounded(peaks)
    return terms.sum(-1) + shift * (labels != loss.ignore_index)[..., None].astype(float), weight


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


def _empty_targets_detached(each: Tensor, counts: Array) -> Tensor:
    terms = ctc.per_label.original(each, counts)
    return where(each.lift(counts > 0), terms, terms.detach())


def _impossible_gets_softmax(likelihood: Tensor, logits: Tensor, possible: Array) -> Tensor:
    """A kernel's gradient is the softmax less the alignments' share, and here there are none."""
    right = ctc.zero_if_impossible.original(likelihood, logits, possible)
    return with_gradient_of(right, right - log_sum_exp(logits).sum(1).reshape(-1, 1) * (1.0 - possible))


def _worst_class_only(loss: spec.MultiMargin, shortfall: Tensor, weights: Array) -> Tensor:
    worst = where(first_largest(shortfall, -1), shortfall, 0)
    return losses.hinge_terms.original(loss, worst, weights) * shortfall.shape[-1]


def _weighted_before_square(loss: spec.MultiMargin, shortfall: Tensor, weights: Array) -> Tensor:
    return losses.hinge_terms.original(loss, shortfall * weights, np.ones_like(weights))


def _weights_forward_only(loss: spec.MultiMargin, shortfall: Tensor, weights: Array) -> Tensor:
    weighted, plain = (
        losses.hinge_terms.original(loss, shortfall, x) for x in (weights, np.ones_like(weights))
    )
    return with_gradient_of(weighted, plain)


def _eps_inside_root(difference: Tensor, eps: float) -> Tensor:
    return sqrt(uncancelled((difference * difference).sum(-1) + eps, difference.shape[-1]))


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
    "loss-terms-broadcast": Fault(
        "an axis of length 1 is lost, so broadcasting multiplies the terms of a masked loss",
        {losses.cross_entropy: _peaks_squeezed},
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
    "ctc-not-per-label": Fault(
        "an example's CTC loss is not divided by its number of labels", {ctc.per_label: lambda each, _: each}
    ),
    "ctc-repeats-need-no-blank": Fault(
        "CTC lets a label follow its equal with no blank in between",
        {ctc.may_skip: lambda states: np.broadcast_to(np.arange(states.shape[1]) % 2 == 1, states.shape)},
    ),
    "ctc-padding-frames-counted": Fault(
        "CTC ignores the examples' numbers of frames",
        {ctc.real_frames: lambda target: np.ones(target.shape, bool)},
    ),
    "ctc-empty-target-detached": Fault(
        "an example with no labels gets no gradient from CTC", {ctc.per_label: _empty_targets_detached}
    ),
    "ctc-impossible-gets-gradient": Fault(
        "an example with too few frames has a CTC loss of 0, but the softmax as its gradient",
        {ctc.zero_if_impossible: _impossible_gets_softmax},
        when="ctc.zero_infinity",
    ),
    "margin-of-worst-class": Fault(
        "the margin loss is that of the worst class alone (Crammer and Singer's)",
        {losses.hinge_terms: _worst_class_only},
    ),
    "margin-weighted-before-square": Fault(
        "the margin loss squares its class weights too",
        {losses.hinge_terms: _weighted_before_square},
        when="multimargin.class_weights",
    ),
    "margin-weights-forward-only": Fault(
        "the margin loss's gradient lacks the class weights",
        {losses.hinge_terms: _weights_forward_only},
        when="multimargin.class_weights",
    ),
    "margin-stays-one": Fault(
        "a margin stays at 1, the usual default", change=setting((spec.MultiMargin, spec.Triplet), margin=1.0)
    ),
    "triplet-eps-inside-root": Fault(
        "a triplet's distances add eps to the sum of squares", {losses.distance: _eps_inside_root}
    ),
}
