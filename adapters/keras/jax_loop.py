"""The two halves of a step, as in Keras's guide to writing a training loop in JAX."""

from typing import Any

import jax
import keras

from conformance.spec import Case

from ..jax.device import make_room
from .loop import LossFunction, Pass, Tensors
from .optimizers import Optimizer
from .variables import Tensor, Variable


def prepare(case: Case) -> None:
    # Keras turns this on for a float64 case, but never off again.
    jax.config.update("jax_explicit_x64_dtypes", "warn")  # type: ignore[no-untyped-call]
    make_room(case.name)


class JaxLoop:
    def __init__(self, loss: LossFunction, model: keras.Model, optimizer: Optimizer) -> None:
        self.loss, self.model, self.optimizer = loss, model, optimizer
        self._backward = jax.jit(jax.grad(self._objective, argnums=(0, 1), has_aux=True))
        self._apply = jax.jit(self.optimizer.stateless_apply)

    def _objective(self, trainable: Any, inputs: Tensors, state: Any, batch: Any) -> Any:
        (fixed, slots), (others, target, weight) = state, batch
        outputs, fixed = self.model.stateless_call(trainable, fixed, inputs | others, training=True)
        output, *masks = keras.tree.flatten(outputs)
        loss = self.loss(target, output)
        with keras.StatelessScope(list(zip(self.optimizer.variables, slots, strict=True))):
            return self.optimizer.scale_loss(loss * weight), (loss, output, masks, fixed)

    def backward(self, inputs: Tensors, others: Tensors, target: Tensor, weight: Tensor) -> Pass:
        state = _values(self.model.non_trainable_variables), _values(self.optimizer.variables)
        (grads, input_grads), (loss, output, masks, fixed) = self._backward(
            _values(self.model.trainable_variables), inputs, state, (others, target, weight)
        )
        _assign(self.model.non_trainable_variables, fixed)
        return Pass(loss, output, masks, grads, input_grads)

    def apply(self, grads: list[Tensor | None]) -> None:
        trainable, slots = self.model.trainable_variables, self.optimizer.variables
        new_trainable, new_slots = self._apply(_values(slots), grads, _values(trainable))
        _assign(trainable + slots, new_trainable + new_slots)

    def device_of(self, x: Tensor) -> str:
        return str(x.device.platform)


def _values(variables: list[Variable]) -> list[Tensor]:
    return [variable.value for variable in variables]


def _assign(variables: list[Variable], values: list[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
