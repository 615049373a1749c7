"""The case's loss, from keras.losses."""

import inspect
from collections.abc import Callable
from typing import Any

from keras import losses, ops

from conformance import spec
from conformance.adapter import Unsupported

from .variables import Tensor


def build_loss(loss: spec.Loss, *, remedied: bool) -> Any:
    match loss:
        case spec.CrossEntropy():
            return _cross_entropy(loss, remedied)
        case spec.MSE():
            return losses.MeanSquaredError()
        case spec.BCEWithLogits():
            return losses.BinaryCrossentropy(from_logits=True)
        case spec.Huber():
            return losses.Huber(float(loss.delta))


def _cross_entropy(loss: spec.CrossEntropy, remedied: bool) -> Any:
    if loss.label_smoothing and loss.class_weights:
        raise Unsupported("Keras's cross-entropy weights examples, so its smoothing cannot weight classes")
    kind = losses.SparseCategoricalCrossentropy
    options = {"from_logits": True, "ignore_class": loss.ignore_index}
    if loss.class_weights:
        remedies = {"reduction": "mean_with_sample_weight"} if remedied else {}
        return _weighted(kind(**options, **remedies), loss.class_weights)
    if not loss.label_smoothing:
        return kind(**options)
    if "label_smoothing" in inspect.signature(kind).parameters:
        return kind(**options, label_smoothing=loss.label_smoothing)
    if loss.ignore_index is not None:
        raise Unsupported("before 3.16, Keras's cross-entropy smooths labels or ignores them, not both")
    dense = losses.CategoricalCrossentropy(from_logits=True, label_smoothing=loss.label_smoothing)
    return lambda labels, logits: dense(ops.one_hot(labels, logits.shape[-1]), logits)


def _weighted(function: Any, class_weights: tuple[float, ...]) -> Callable[[Tensor, Tensor], Tensor]:
    """As `fit` does with its `class_weight`. Keras masks the weights of ignored labels."""
    weights, last = ops.convert_to_tensor(class_weights, function.dtype), len(class_weights) - 1
    return lambda labels, logits: function(labels, logits, ops.take(weights, ops.clip(labels, 0, last)))
