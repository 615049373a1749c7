"""The case's loss, from mlx.nn.losses."""

import mlx.core as mx
from mlx.nn import losses

from conformance import spec
from conformance.adapter import Unsupported


def mean_loss(loss: spec.Loss, output: mx.array, target: mx.array) -> mx.array:
    match loss:
        case spec.CrossEntropy():
            return _cross_entropy(loss, output, target)
        case spec.MSE():
            return losses.mse_loss(output, target, reduction="mean")
        case spec.BCEWithLogits():
            return losses.binary_cross_entropy(output, target, reduction="mean")
        case spec.Huber():
            return losses.huber_loss(output, target, loss.delta, reduction="mean")
    raise Unsupported(f"the adapter does not translate {type(loss).__name__}")


def _cross_entropy(loss: spec.CrossEntropy, logits: mx.array, labels: mx.array) -> mx.array:
    smoothing = loss.label_smoothing
    if smoothing == 1:
        raise Unsupported("MLX's cross-entropy refuses a label smoothing of 1")
    if smoothing and loss.class_weights:
        raise Unsupported("MLX's cross-entropy weights examples, so its smoothing cannot weight classes")
    if loss.ignore_index is None and not loss.class_weights:
        return losses.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="mean")
    counted = mx.ones(labels.shape) if loss.ignore_index is None else labels != loss.ignore_index
    labels, weights = mx.where(counted, labels, 0), mx.array(counted, logits.dtype)
    if loss.class_weights:
        weights = weights * mx.array(loss.class_weights, logits.dtype)[labels]
    return losses.cross_entropy(logits, labels, weights, -1, smoothing, reduction="sum") / weights.sum()
