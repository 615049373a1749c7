"""The two halves of a step, as in Keras's guide to writing a training loop in PyTorch."""

import keras
import torch

from .loop import LossFunction, Pass, Tensors
from .optimizers import Optimizer
from .variables import Tensor


class TorchLoop:
    def __init__(self, loss: LossFunction, model: keras.Model, optimizer: Optimizer) -> None:
        self.loss, self.model, self.optimizer = loss, model, optimizer

    def backward(self, inputs: Tensors, others: Tensors, target: Tensor, weight: Tensor) -> Pass:
        inputs = {name: x.requires_grad_() for name, x in inputs.items()}
        output, *masks = keras.tree.flatten(self.model(inputs | others, training=True))
        loss = self.loss(target, output)
        self.model.zero_grad()
        self.optimizer.scale_loss(loss * weight).backward()
        grads = [variable.value.grad for variable in self.model.trainable_variables]
        return Pass(loss, output, masks, grads, {name: x.grad for name, x in inputs.items()})

    def apply(self, grads: list[Tensor | None]) -> None:
        with torch.no_grad():
            self.optimizer.apply(grads, self.model.trainable_variables)

    def device_of(self, x: Tensor) -> str:
        return str(x.device)
