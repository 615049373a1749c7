"""Connectionist temporal classification. Its gradient comes from differentiating the forward recursion."""

import numpy as np

from conformance.oracle.axes import log_sum_exp
from conformance.oracle.formula import formula
from conformance.oracle.ops import NOWHERE, gather, log_softmax, rounded, where
from conformance.oracle.tensor import Tensor
from conformance.spec import CTC, Array


def ctc(loss: CTC, logits: Tensor, target: Array) -> tuple[Tensor, float]:
    counts = ((target >= 0) & (target != loss.blank)).sum(1, keepdims=True)
    return per_label(-_log_likelihood(loss, logits, target, counts), counts), len(target)


@formula
def per_label(losses: Tensor, counts: Array) -> Tensor:
    return losses / np.maximum(counts, 1)


def _log_likelihood(loss: CTC, logits: Tensor, target: Array, counts: Array) -> Tensor:
    """The forward recursion, over states that are the labels with a blank before, between and after."""
    examples, frames, classes = logits.shape
    log_p = rounded(log_softmax(logits), classes, frames)
    places = np.arange(2 * counts.max() + 1)
    states = np.full((examples, len(places)), loss.blank)
    states[:, 1::2] = target[:, : counts.max()]
    emitted = (log_p @ log_p.lift(1.0 * (np.arange(classes)[:, None] == states[:, None, :]))).T
    emitted = _from_both_ends(emitted, target)
    sources = np.maximum(places[:, None] - np.arange(3), NOWHERE)  # stay, move on, or skip a blank
    allowed = (sources != NOWHERE) & (places <= 2 * counts)[..., None]
    allowed[..., 2] &= may_skip(states)
    alpha, reached = log_p.lift(np.zeros(states.shape)), np.broadcast_to(places == 0, states.shape)
    for frame, is_real in enumerate(real_frames(target).T[..., None]):
        ways = allowed & reached[:, sources]
        moved = _log_sum(gather(alpha, sources), ways) + gather(emitted, np.array([frame]))
        alpha = where(log_p.lift(is_real), rounded(moved.reshape(*states.shape)), alpha)
        reached = np.where(is_real, ways.any(-1), reached)
    ends = reached & (places >= 2 * counts - 1)
    return zero_if_impossible(_log_sum(alpha, ends), logits, ends.any(-1, keepdims=True))


def _from_both_ends(emitted: Tensor, target: Array) -> Tensor:
    """The identity. Kernels take its gradient as exp(α + β − likelihood), of terms as large as the loss."""
    xp, real = emitted.xp, emitted.lift(1.0 * (target >= 0)[:, None, :]).value
    path = xp.broadcast_to(xp.sum(emitted.value * real, axis=-1, keepdims=True), emitted.value.shape)
    return emitted.derive(
        emitted.value, (emitted, lambda g: g * xp.exp(emitted.arithmetic.in_accumulator(path) - path))
    )


@formula
def may_skip(states: Array) -> Array:
    """Only between two labels that differ."""
    return np.asarray(states != np.roll(states, 2, axis=1))


@formula
def real_frames(target: Array) -> Array:
    return target >= 0


@formula
def zero_if_impossible(likelihood: Tensor, logits: Tensor, possible: Array) -> Tensor:
    return where(likelihood.lift(possible), likelihood, 0)


def _log_sum(x: Tensor, counted: Array) -> Tensor:
    """Where nothing counts it is finite and means nothing, since an infinity would spoil the noise."""
    return log_sum_exp(where(x.lift(counted), x, np.where(counted.any(-1, keepdims=True), -np.inf, 0.0)))
