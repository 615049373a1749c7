"""Losses. Each is a mean over the whole batch, however that is split."""

from collections.abc import Iterator

from conformance.spec.base import Fraction, NonNegative, Positive, Spec


class CrossEntropy(Spec, frozen=True):
    """Over the last axis. The mean divides by the summed class weights of the labels that count.

    Each of those labels also adds `z_loss` times the square of its logits' logsumexp.
    """

    label_smoothing: Fraction = 0.0
    ignore_index: int | None = None
    class_weights: tuple[Positive, ...] | None = None
    z_loss: NonNegative = 0.0

    def _problems(self) -> Iterator[str]:
        if self.z_loss and self.class_weights:
            yield "a z-loss has no agreed meaning beside class weights"


class MSE(Spec, frozen=True):
    """The mean of the squared errors."""


class BCEWithLogits(Spec, frozen=True):
    """Binary cross-entropy of `sigmoid(output)`, against targets between 0 and 1."""


class Huber(Spec, frozen=True):
    """Half the squared error up to `delta`, and linear beyond it."""

    delta: Positive = 1.0


Loss = CrossEntropy | MSE | BCEWithLogits | Huber
"""Any loss. Each is a mean over the whole batch, however that is split."""
