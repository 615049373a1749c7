"""The case's loss, from torch.nn.functional."""

import torch
from torch import Tensor
from torch.nn import functional

from conformance import spec


def mean_loss(loss: spec.Loss, output: Tensor, target: Tensor) -> Tensor:
    match loss:
        case spec.CrossEntropy():
            weights = torch.tensor(loss.class_weights, device=output.device) if loss.class_weights else None
            ignored = -100 if loss.ignore_index is None else loss.ignore_index
            return functional.cross_entropy(
                output.flatten(0, -2),
                target.flatten(),
                weights,
                ignore_index=ignored,
                label_smoothing=loss.label_smoothing,
            )
        case spec.MSE():
            return functional.mse_loss(output, target)
        case spec.BCEWithLogits():
            return functional.binary_cross_entropy_with_logits(output, target)
        case spec.Huber():
            return functional.huber_loss(output, target, delta=loss.delta)
