"""Losses. Each is a mean over the whole batch, however that is split."""

from collections.abc import Iterator

from conformance.spec.base import Count, Fraction, NonNegative, Positive, Shape, Spec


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


class CTC(Spec, frozen=True):
    """Connectionist temporal classification of logits (batch, frames, classes).

    An example's loss is divided by its number of labels, or by 1. Its target has an entry for each frame:
    its labels, then `blank` up to its own number of frames, then -1. With `zero_infinity` some examples have
    too few frames for their labels, and their loss and gradient are 0.
    """

    blank: Count = 0
    zero_infinity: bool = False


class MultiMargin(Spec, frozen=True):
    """`max(margin - x[label] + x[i], 0)`, or its square, summed over the other classes and divided by all.

    An example counts as much as its label's class weight, but the mean divides by the number of labels.
    """

    margin: Positive = 1.0
    squared: bool = False
    class_weights: tuple[Positive, ...] | None = None


class Triplet(Spec, frozen=True):
    """`max(‖a - p + eps‖ - ‖a - n + eps‖ + margin, 0)` of an output (batch, 3, width) that holds a, p and n.

    Its target is a 0 for each example, and means nothing.
    """

    margin: Positive = 1.0
    eps: Positive = 1e-6


Loss = CrossEntropy | MSE | BCEWithLogits | Huber | CTC | MultiMargin | Triplet
"""Any loss. Each is a mean over the whole batch, however that is split."""


def output_problems(loss: Loss, shape: Shape) -> Iterator[str]:
    """What keeps the loss from taking an output of this shape."""
    match loss:
        case CrossEntropy() | MultiMargin():
            if len(shape) < 2:
                name = type(loss).__name__
                yield f"the model gives one number for each example, and {name} needs an axis of classes"
            if loss.class_weights is not None and len(loss.class_weights) != shape[-1]:
                yield f"{len(loss.class_weights)} class weights for {shape[-1]} classes"
        case CTC() if len(shape) != 3 or shape[-1] <= max(loss.blank, 1):
            yield f"{loss!r} takes (batch, frames, classes), with the blank and another class, not {shape}"
        case Triplet() if len(shape) != 3 or shape[1] != 3:
            yield f"Triplet takes (batch, 3, width), not {shape}"
    if isinstance(loss, CrossEntropy) and (shape[-1], loss.ignore_index) == (1, 0):
        yield "the one class is ignored, so there are only ignored labels"
