"""What a PyTorch run is bound to change, and its schedulers."""

import torch
from torch import distributed, nn
from torch.optim.lr_scheduler import LRScheduler


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def takes_gradients(value: nn.Module | torch.Tensor, holder: object, optimized: set[int]) -> bool:
    """A teacher is often frozen by no more than `eval()`, and by being left out of the optimizer."""
    if isinstance(value, nn.Module):
        return any(takes_gradients(each, value, optimized) for each in value.parameters())
    is_in_eval = isinstance(holder, nn.Module) and not holder.training
    is_teacher = optimized and id(value) not in optimized and is_in_eval
    return bool(value.requires_grad and not is_teacher)


def is_running_statistic(value: object, holder: nn.Module) -> bool:
    is_tracking = holder.training and getattr(holder, "track_running_stats", False)
    return bool(is_tracking) and any(value is each for each in holder.buffers())


def epoch_of(scheduler: LRScheduler) -> int | None:
    return scheduler.state_dict().get("last_epoch")


def add_epoch(scheduler: LRScheduler) -> None:
    """To its count alone: it takes no step."""
    state = scheduler.state_dict()
    scheduler.load_state_dict(state | {"last_epoch": state["last_epoch"] + 1})
