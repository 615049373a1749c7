"""The case's loss, from torch.nn.functional."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from conformance import spec


def mean_loss(
    loss: spec.Loss, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor, Tensor], Tensor]:
    """Chosen ahead of the forward pass, since torch 2.10 cannot compile a `match`."""
    match loss:
        case spec.CrossEntropy(z_loss=z_loss) if z_loss:
            plain, ignored = (
                mean_loss(replace(loss, z_loss=0.0), device, dtype),
                weights_and_ignored(loss, device, dtype)[1],
            )
            return lambda output, target: plain(output, target) + z_loss * _mean_z(output, target != ignored)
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


def _mean_z(logits: Tensor, counted: Tensor) -> Tensor:
    """torch has no z-loss."""
    log_z = logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(-1)
    return (log_z.square() * counted).sum() / counted.sum()


def weights_and_ignored(
    loss: spec.CrossEntropy, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor | None, int]:
    """The class weights and the ignored label, as torch takes them."""
    weights = torch.tensor(loss.class_weights, device=device, dtype=dtype) if loss.class_weights else None
    return weights, -100 if loss.ignore_index is None else loss.ignore_index
