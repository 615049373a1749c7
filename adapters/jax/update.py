"""The second half of a step: the optimizer with the loop around it, as one Optax transformation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from conformance import spec
from conformance.spec import Case, param_shapes

from ..components import Component
from .optimizers import Transform, build_optimizer, own_optimizer
from .scope import Tensors
from .sharding import Plan
from .slots import states_in

Snapshots = dict[str, Tensors]  # the gradients as Optax "received" them, and as it "handed" them on


def passes_per_step(case: Case) -> int:
    """DynamicScale moves with every backward pass, so under it all micro-batches go into one."""
    return 1 if case.scaler else max(len(case.data.micro_batches), 1)


def transformation(case: Case, component: Component | None, *, remedied: bool) -> Transform:
    trainable = case.trainable()
    tx = optax.chain(_inject(), _clip(case.clip), _snapshot("handed"), _grouped(case, component, remedied))
    if case.skip_nonfinite:
        tx = optax.apply_if_finite(tx, max_consecutive_errors=case.steps * passes_per_step(case))
    tx = optax.chain(_snapshot("received"), tx)
    if (count := passes_per_step(case)) > 1:
        remedies = {"accumulator_dtype": float} if remedied else {}
        steps = optax.MultiSteps(tx, count, **remedies)
        # Its `gradient_transformation()` is of the plain kind, to which a wrapper passes no injections.
        tx = optax.GradientTransformationExtraArgs(steps.init, steps.update)
    if case.frozen:
        frozen = {name: name not in trainable for name in param_shapes(case.model)}
        tx = optax.selective_transform(tx, freeze_mask=frozen)
    return tx


def update(
    case: Case,
    plan: Plan,
    component: Component | None,
    params: Tensors,
    opt_state: Any,
    grads: Tensors,
    finite: Array | None,
    injections: Tensors,
) -> tuple[Tensors, Any, Snapshots]:
    params, opt_state, grads = plan.constrain((params, opt_state, grads), plan.weight_split)
    tx = transformation(case, component, remedied=plan.remedied)
    updates, new_state = tx.update(grads, opt_state, params, injections=injections)
    new = optax.apply_updates(params, updates), new_state
    if finite is not None:  # the way that Flax's examples skip a step
        new = jax.tree.map(partial(jnp.where, finite), new, (params, opt_state))
    return *new, _snapshots(new_state)


def _snapshots(opt_state: Any) -> Snapshots:
    return {
        name: {param: g for param, g in grads.items() if not isinstance(g, optax.MaskedNode)}
        for state in states_in(opt_state, optax.SnapshotState)
        for name, grads in state.measurement.items()
    }


def _grouped(case: Case, component: Component | None, remedied: bool) -> Transform:
    settings = {name: case.optimizer_for(name) for name in case.trainable()}
    distinct = list(dict.fromkeys(settings.values()))
    build = partial(own_optimizer, component) if component else partial(build_optimizer, remedied=remedied)
    optimizers = {str(index): build(o, case.schedule) for index, o in enumerate(distinct)}
    if len(optimizers) == 1:
        return optimizers["0"]
    labels = {name: str(distinct.index(o)) for name, o in settings.items()}
    return optax.partition(optimizers, partial(jax.tree.map_with_path, lambda path, _: labels[path[0].key]))


def _clip(clip: spec.ClipNorm | spec.ClipValue | None) -> Transform:
    match clip:
        case spec.ClipNorm(limit):
            return optax.clip_by_global_norm(limit)
        case spec.ClipValue(limit):
            return optax.clip(limit)
    return optax.identity()


def _snapshot(name: str) -> Transform:
    return optax.snapshot(name, lambda grads: grads)


def _inject() -> Transform:
    def add(grads: Tensors, state: Any, params: Any = None, *, injections: Tensors) -> tuple[Tensors, Any]:
        spoiled = {name: grads[name] + x.astype(grads[name].dtype) for name, x in injections.items()}
        return grads | spoiled, state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), add)
