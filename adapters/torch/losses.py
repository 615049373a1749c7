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
            plain = mean_loss(replace(loss, z_loss=0.0), device, dtype)
            _, ignored = weights_and_ignored(loss, device, dtype)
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
        case spec.CTC():
            return partial(_ctc, loss)
        case spec.MultiMargin(margin, squared):
            weights = _class_weights(loss, device, dtype)
            return lambda output, target: functional.multi_margin_loss(
                output.flatten(0, -2), target.flatten(), 2 if squared else 1, margin, weights
            )
        case spec.Triplet(margin, eps):
            return lambda x, _: functional.triplet_margin_loss(x[:, 0], x[:, 1], x[:, 2], margin, eps=eps)


def _ctc(loss: spec.CTC, logits: Tensor, target: Tensor) -> Tensor:
    is_label = (target >= 0) & (target != loss.blank)
    lengths = (target >= 0).sum(1), is_label.sum(1)
    log_p = logits.log_softmax(-1).transpose(0, 1)
    return functional.ctc_loss(
        log_p, target * is_label, *lengths, loss.blank, zero_infinity=loss.zero_infinity
    )


def _mean_z(logits: Tensor, counted: Tensor) -> Tensor:
    """torch has no z-loss."""
    log_z = logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(-1)
    return (log_z.square() * counted).sum() / counted.sum()


def weights_and_ignored(
    loss: spec.CrossEntropy, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor | None, int]:
    """The class weights and the ignored label, as torch takes them."""
    return _class_weights(loss, device, dtype), -100 if loss.ignore_index is None else loss.ignore_index


def _class_weights(
    loss: spec.CrossEntropy | spec.MultiMargin, device: torch.device, dtype: torch.dtype
) -> Tensor | None:
    return torch.tensor(loss.class_weights, device=device, dtype=dtype) if loss.class_weights else None
