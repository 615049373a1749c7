"""The average of the weights, by optax.incremental_update."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from conformance import spec

from .slots import states_in


class Average(NamedTuple):
    weights: dict[str, Any]
    updates: Any


def averaged(
    ema: spec.EMA, average: Average, params: dict[str, Any], opt_state: Any, finite: jax.Array | None
) -> Average:
    """After a call of the optimizer, whose state tells whether that was a step."""
    signs = [
        *(state.mini_step == 0 for state in states_in(opt_state, optax.MultiStepsState)),
        *(state.last_finite for state in states_in(opt_state, optax.ApplyIfFiniteState)),
    ]
    stepped = reduce(jnp.logical_and, signs, jnp.asarray(True) if finite is None else finite)
    new = Average(optax.incremental_update(params, average.weights, 1 - ema.decay), average.updates + 1)
    chosen: Average = jax.tree.map(partial(jnp.where, stepped), new, average)
    return chosen
