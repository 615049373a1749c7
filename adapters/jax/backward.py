"""The first half of a step: from the weights and some micro-batches to the loss and the gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.training.dynamic_scale import DynamicScale
from jax import Array

from conformance import spec

from ..components import Component
from .chunked_loss import chunked_loss
from .fp8 import histories
from .losses import mean_loss, own_loss
from .model import forward
from .scope import Scope, Tensors
from .sharding import PER_DEVICE, WHOLE, Plan


@dataclass(frozen=True)
class Objective:
    """All that the program depends on, so cases that differ in their optimizer alone share it."""

    plan: Plan
    loss: spec.Loss
    dtype: str
    on_cudnn: bool = False  # the attention
    component: Component | None = None


class DeviceBatch(NamedTuple):
    """One micro-batch, on the devices."""

    inputs: Tensors  # the arrays whose gradients are due
    others: Tensors
    share: spec.Array  # what its mean loss is multiplied by, per shard
    key: Any = None  # for dropout


class Pass(NamedTuple):
    losses: Array  # per shard
    outputs: list[Array]  # per micro-batch, as are the input gradients and the masks
    input_grads: list[Tensors]
    masks: list[Tensors]
    grads: Tensors
    buffers: Tensors
    scaler: DynamicScale | None
    finite: Array | None  # as the scaler found the gradients
    traced: bool


def backward(
    objective: Objective,
    params: Tensors,
    buffers: Tensors,
    scaler: DynamicScale | None,
    micro_batches: Sequence[DeviceBatch],
    injections: Tensors,
) -> Pass:
    plan, evaluate = objective.plan, partial(_evaluate, objective)
    if plan.shards > 1:  # differentiating through it sums the gradients over the devices
        evaluate = jax.shard_map(
            evaluate, mesh=plan.mesh, in_specs=(WHOLE, PER_DEVICE, PER_DEVICE, WHOLE), out_specs=PER_DEVICE
        )

    def total_loss(
        params: Tensors, inputs: list[Tensors], overwritten: Tensors
    ) -> tuple[Array, tuple[Array, list[Array], list[Tensors], Tensors]]:
        params = plan.constrain(params, plan.weight_split)
        params = params | {name: _with_gradient_added(params[name], x) for name, x in injections.items()}
        losses, outputs, masks, statistics = jnp.zeros(plan.shards), [], [], buffers | overwritten
        for micro, given in zip(micro_batches, inputs, strict=True):
            arrays = plan.constrain(micro.others | given, plan.batch_split)
            loss, output, kept, statistics = evaluate(params, statistics, arrays, micro.key)
            losses += loss * micro.share
            outputs.append(output)
            masks.append(kept)
        return losses.sum(), (losses, outputs, masks, statistics)

    arguments, finite = (params, [micro.inputs for micro in micro_batches], histories(buffers)), None
    if scaler is None:
        (_, seen), found = jax.value_and_grad(total_loss, (0, 1, 2), has_aux=True)(*arguments)
    else:
        differentiate = scaler.value_and_grad(total_loss, (0, 1, 2), has_aux=True)
        scaler, finite, (_, seen), found = differentiate(*arguments)
    (losses, outputs, masks, buffers), (grads, input_grads, overwritten) = seen, found
    return Pass(
        losses,
        outputs,
        input_grads,
        masks,
        grads,
        buffers | overwritten,
        scaler,
        finite,
        isinstance(losses, jax.core.Tracer),
    )


def _evaluate(
    objective: Objective, params: Tensors, buffers: Tensors, batch: Tensors, key: Array | None
) -> tuple[Array, Array, Tensors, Tensors]:
    """The loss, the output, the dropout masks and the new buffers."""
    plan, loss, dtype = objective.plan, objective.loss, objective.dtype
    if key is not None and plan.shards > 1:
        key = jax.random.fold_in(key, jax.lax.axis_index("x"))
    scope = Scope(
        plan.model,
        dtype,
        params,
        dict(buffers),
        batch,
        plan.remedied,
        objective.on_cudnn,
        objective.component,
        key,
    )
    layers = plan.model[:-1] if plan.mode == "chunked_loss" else plan.model
    output = forward(layers, batch["input"], scope, remat=plan.mode == "remat")
    if plan.mode == "chunked_loss":
        head = partial(forward, plan.model[-1:], scope=scope, remat=False)
        output, mean = chunked_loss(loss, head, output, batch["target"])
    elif component := scope.own(loss):
        mean = own_loss(component, loss, output, batch["target"])
    else:
        mean = mean_loss(loss, output, batch["target"], batch.get("real"))
    return sum(scope.penalties.values(), mean)[None], output, scope.masks, scope.buffers


@jax.custom_vjp
def _with_gradient_added(x: Array, addend: Array) -> Array:
    """An injection has to happen inside the backward pass, since DynamicScale checks right after it."""
    return x


_with_gradient_added.defvjp(
    lambda x, addend: (x, addend), lambda addend, g: (g + addend.astype(g.dtype), None)
)
