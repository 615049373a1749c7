"""Losses. Each is a mean over the whole batch, however that is split."""

from conformance.spec.base import Fraction, Positive, Spec


class CrossEntropy(Spec, frozen=True):
    """Over the last axis. The mean divides by the summed class weights of the labels that count."""

    label_smoothing: Fraction = 0.0
    ignore_index: int | None = None
    class_weights: tuple[Positive, ...] | None = None


class MSE(Spec, frozen=True):
    pass


class BCEWithLogits(Spec, frozen=True):
    pass


class Huber(Spec, frozen=True):
    delta: Positive = 1.0


Loss = CrossEntropy | MSE | BCEWithLogits | Huber
