"""What differs between Keras's backends: the autodiff, and how an optimizer is applied."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from .variables import Tensor

Tensors = dict[str, Tensor]
LossFunction = Callable[[Tensor, Tensor], Tensor]  # of the target and the output


class Pass(NamedTuple):
    """One micro-batch. The gradients are of the weighted and scaled loss."""

    loss: Tensor
    output: Tensor
    masks: list[Tensor]
    grads: list[Tensor | None]  # of `model.trainable_variables`
    input_grads: Tensors


class Loop(Protocol):
    def backward(self, inputs: Tensors, others: Tensors, target: Tensor, weight: Tensor) -> Pass:
        """Only `inputs` get gradients, but the model takes `others` as well."""
        ...

    def apply(self, grads: list[Tensor | None]) -> None: ...

    def device_of(self, x: Tensor) -> str: ...
