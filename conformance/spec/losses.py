"""Losses. Each is a mean over the whole batch, however that is split."""

from conformance.spec.base import Fraction, Positive, Spec


class CrossEntropy(Spec, frozen=True):
    """Over the last axis. The mean divides by the summed class weights of the labels that count."""

    label_smoothing: Fraction = 0.0
    ignore_index: int | None = None
    class_weights: tuple[Positive, ...] | None = None


class MSE(Spec, frozen=True):
    """The mean of the squared errors."""


class BCEWithLogits(Spec, frozen=True):
    """Binary cross-entropy of `sigmoid(output)`, against targets between 0 and 1."""


class Huber(Spec, frozen=True):
    """Half the squared error up to `delta`, and linear beyond it."""

    delta: Positive = 1.0


Loss = CrossEntropy | MSE | BCEWithLogits | Huber
"""Any loss. Each is a mean over the whole batch, however that is split."""
