"""The state of optax.lbfgs: a ring of pairs, and the last weights in place of the last move."""

from typing import Any

import jax
import numpy as np
import optax

from conformance.spec import Array, Arrays, Case, State

from .layouts import flax_axes, from_flax, to_flax
from .slots import states_in

_RINGS = {"moves": "diff_params_memory", "grad_changes": "diff_updates_memory"}


def read_history(case: Case, opt_state: Any, params: Arrays) -> dict[str, Arrays]:
    def slots(state: Any, name: str) -> Arrays:
        def unrolled(ring: Array) -> Array:
            return np.stack([from_flax(row, axes[name]) for row in np.roll(ring, 1 - state.count, 0)])

        return {
            "step": state.count,
            "prev_grad": from_flax(state.updates[name], axes[name]),
            "prev_move": from_flax(params[name] - state.params[name], axes[name]),
        } | {slot: unrolled(getattr(state, field)[name]) for slot, field in _RINGS.items()}

    axes, states = flax_axes(case.model), states_in(opt_state, optax.ScaleByLBFGSState)
    return {name: slots(state, name) for state in states if state.count for name in case.trainable()}


def write_history(case: Case, opt_state: Any, given: State) -> Any:
    def holds_history(state: Any) -> bool:
        return isinstance(state, optax.ScaleByLBFGSState)

    def written(state: Any) -> Any:
        if not (holds_history(state) and given.slots):
            return state
        axes, slots = flax_axes(case.model), given.slots
        count = np.int32(next(iter(slots.values()))["step"])
        moves, changes = (
            {
                name: np.roll([to_flax(row, axes[name]) for row in held[slot]], count - 1, 0)
                for name, held in slots.items()
            }
            for slot in _RINGS
        )
        params = {
            name: to_flax(given.params[name] - held["prev_move"], axes[name]) for name, held in slots.items()
        }
        grads = {name: to_flax(held["prev_grad"], axes[name]) for name, held in slots.items()}
        # Optax keeps these reciprocals beside the pairs. They are judged by their effect on the step.
        curvatures = np.asarray(jax.vmap(optax.tree.vdot)(moves, changes), state.weights_memory.dtype)
        return state._replace(
            count=count,
            params=state.params | params,
            updates=state.updates | grads,
            diff_params_memory=state.diff_params_memory | moves,
            diff_updates_memory=state.diff_updates_memory | changes,
            weights_memory=np.reciprocal(curvatures, out=np.zeros_like(curvatures), where=curvatures != 0),
        )

    return jax.tree.map(written, opt_state, is_leaf=holds_history)
