"""What a strategy tells the one training loop."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from conformance.spec import Case

from .evidence import Evidence, Signs
from .model import Network, Tensors

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

Model = Callable[[Tensor, Tensors], Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]


def model_then_loss(model: Model, loss: Loss, batch: Tensors) -> tuple[Tensor, Tensor]:
    output = model(batch["input"], batch)
    return output, loss(output, batch["target"])


@dataclass(frozen=True)
class Execution:
    """The defaults are plain eager training on one device."""

    model: Model
    objective: Callable[[Model, Loss, Tensors], tuple[Tensor, Tensor]] = model_then_loss  # the output too
    # Around a micro-batch's forward and backward pass, given whether it is the step's last
    around_pass: Callable[[bool], AbstractContextManager[object]] = nullcontext
    wrap_forward: Wrapper = lambda forward: forward  # around the model and the loss
    wrap_update: Wrapper = lambda step: step  # around the optimizer's step
    wrap_optimizer: Callable[[Any], Any] = lambda kind: kind  # around the optimizer's class
    switches: Mapping[str, bool] = field(default_factory=dict)  # of the optimizer: foreach, fused
    tf32: bool | None = None  # None leaves PyTorch's defaults
    deterministic: bool = False

    # This rank's part of the batch. The engine averages gradients over that many ranks.
    shard: tuple[int, int] = (0, 1)
    coupled: bool = False  # a rank's output depends on the other ranks' rows

    owes_kernel: bool = False  # the one that the case is shaped for, since the mode does not choose kernels
    signs: Signs = field(default_factory=dict)
    shows_no_sign: Callable[[torch.optim.Optimizer], bool] = lambda _: False  # its next update, by design
    inspect: Callable[[torch.optim.Optimizer], Evidence] = lambda _: Evidence(True, "")


# It may change the network in place. The optimizer is built afterwards.
Strategy = Callable[[Network, Case], Execution]
