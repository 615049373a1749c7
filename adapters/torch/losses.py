"""The case's loss, from torch.nn.functional."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from conformance import spec


def mean_loss(
    loss: spec.Loss, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor, Tensor], Tensor]:
    """Chosen ahead of the forward pass, since torch 2.10 cannot compile a `match`."""
    match loss:
        case spec.CrossEntropy(smoothing):
            weights, ignored = weights_and_ignored(loss, device, dtype)
            return lambda output, target: functional.cross_entropy(
                output.flatten(0, -2),
                target.flatten(),
                weights,
                ignore_index=ignored,
                label_smoothing=smoothing,
            )
        case spec.MSE():
            return functional.mse_loss
        case spec.BCEWithLogits():
            return functional.binary_cross_entropy_with_logits
        case spec.Huber():
            return partial(functional.huber_loss, delta=loss.delta)


def weights_and_ignored(
    loss: spec.CrossEntropy, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor | None, int]:
    """The class weights and the ignored label, as torch takes them."""
    weights = torch.tensor(loss.class_weights, device=device, dtype=dtype) if loss.class_weights else None
    return weights, -100 if loss.ignore_index is None else loss.ignore_index
