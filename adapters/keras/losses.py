"""The case's loss, from keras.losses."""

from keras import losses, ops

from conformance import spec
from conformance.adapter import Unsupported

from .places import Tensor


def mean_loss(loss: spec.Loss, output: Tensor, target: Tensor) -> Tensor:
    match loss:
        case spec.CrossEntropy():
            return _cross_entropy(loss, output, target)
        case spec.MSE():
            return losses.MeanSquaredError()(target, output)
        case spec.BCEWithLogits():
            return losses.BinaryCrossentropy(from_logits=True)(target, output)
        case spec.Huber():
            return losses.Huber(loss.delta)(target, output)


def _cross_entropy(loss: spec.CrossEntropy, logits: Tensor, labels: Tensor) -> Tensor:
    if loss.label_smoothing and loss.class_weights:
        raise Unsupported("Keras's cross-entropy weights examples, so its smoothing cannot weight classes")
    function = losses.SparseCategoricalCrossentropy(
        from_logits=True,
        ignore_class=loss.ignore_index,
        label_smoothing=loss.label_smoothing,
        reduction="mean_with_sample_weight" if loss.class_weights else "sum_over_batch_size",
    )
    if not loss.class_weights:
        return function(labels, logits)
    # As `fit` does with its `class_weight`. Keras masks the weights of ignored labels.
    weights = ops.convert_to_tensor(loss.class_weights, function.dtype)
    return function(labels, logits, ops.take(weights, ops.clip(labels, 0, len(loss.class_weights) - 1)))
