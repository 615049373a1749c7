"""Where Optax keeps the spec's slots. It works on a state whose leaves are NumPy arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Array, Arrays, Case, State

from .layouts import flax_axes, from_flax, to_flax

_MOMENTS = {"step": "count", "exp_avg": "mu", "exp_avg_sq": "nu"}

# For each kind of state, the field that holds each slot.
_FIELDS: dict[type, dict[str, str]] = {
    optax.TraceState: {"momentum_buffer": "trace"},
    optax.ScaleByAdamState: _MOMENTS | {"exp_inf": "nu"},
    optax.ScaleByAmsgradState: _MOMENTS | {"max_exp_avg_sq": "nu_max"},
    optax.ScaleByRssState: {"sum": "sum_of_squares"},
    optax.ScaleByAdaDeltaState: {"square_avg": "e_g", "acc_delta": "e_x"},
    optax.ScaleByRmsState: {"square_avg": "nu"},
    optax.ScaleByRStdDevState: {"square_avg": "nu", "grad_avg": "mu"},
    optax.ScaleByRpropState: {"prev": "prev_updates", "step_size": "step_sizes"},
    optax.ScaleByLionState: {"exp_avg": "mu"},
    optax.FactoredState: {"step": "count", "variance": "v", "row_var": "v_row", "col_var": "v_col"},
    optax.contrib.MuonState: {"step": "count", "momentum_buffer": "mu"},
}
_FACTORS = {"row_var": "col_var", "col_var": "row_var"}


class _Place(NamedTuple):
    param: str
    slot: str
    field: str
    negated: bool  # optax.rmsprop's momentum comes after the rate, and with it after the minus sign


def read_slots(case: Case, opt_state: Any) -> dict[str, Arrays]:
    axes, given, slots = flax_axes(case.model), case.slots(), dict[str, Arrays]()
    for state in states_in(opt_state, *_FIELDS):
        for param, slot, field, negated in _places(case, state):
            x = state.count if slot == "step" else getattr(state, field)[param]
            x = x.reshape(given[param][slot].shape) if slot in _FACTORS else from_flax(x, axes[param])
            slots.setdefault(param, {})[slot] = -x if negated else x
    return slots


def read_counters(opt_state: Any) -> dict[str, float]:
    """Each group counts for itself. If they disagree, the count is no number."""
    counts = {float(state.count) for state in states_in(opt_state, optax.ScaleByScheduleState)}
    return {"schedule_step": min(counts) if len(counts) == 1 else np.nan} if counts else {}


def write_state(case: Case, opt_state: Any, given: State) -> Any:
    """What Optax keeps and the spec does not, such as Muon's count, stays as `init` made it."""
    axes = flax_axes(case.model)

    def written(state: Any) -> Any:
        if isinstance(state, optax.ScaleByScheduleState):
            return state._replace(count=np.int32(given.counters["schedule_step"]))
        for param, slot, field, negated in _places(case, state):
            if (x := given.slots.get(param, {}).get(slot)) is None:
                continue
            new: Array = x.ravel() if slot in _FACTORS else to_flax(-x if negated else x, axes[param])
            value = np.int32(new) if slot == "step" else getattr(state, field) | {param: new}
            state = state._replace(**{field: value})
        return state

    kinds = (*_FIELDS, optax.ScaleByScheduleState)
    return jax.tree.map(written, opt_state, is_leaf=lambda x: isinstance(x, kinds))


def states_in(opt_state: Any, *kinds: type) -> list[Any]:
    leaves = jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, kinds))
    return [leaf for leaf in leaves if isinstance(leaf, kinds)]


def _places(case: Case, state: Any) -> Iterator[_Place]:
    """Of all that one of Optax's states holds."""
    if not (fields := _FIELDS.get(type(state))):
        return
    per_param = next(value for value in state if isinstance(value, dict))
    for param, slots in case.slots().items():
        if isinstance(per_param[param], optax.MaskedNode):  # another group's
            continue
        for slot in _held(state, param, slots.keys() & fields.keys()):
            field = fields[_factor_in_optax(case, param, slot) if slot in _FACTORS else slot]
            negated = field == "trace" and isinstance(case.optimizer, spec.RMSprop)
            yield _Place(param, slot, field, negated)


def _held(state: Any, param: str, in_spec: set[str]) -> set[str]:
    if isinstance(state, optax.contrib.MuonState):
        return in_spec | {"step"}
    if isinstance(state, optax.FactoredState) and state.v[param].ndim > 1:  # too small to be factored
        return {"step", "variance"}
    return in_spec


def _factor_in_optax(case: Case, param: str, slot: str) -> str:
    """To Optax, a row runs along the longer axis, or along the last of two equal ones."""
    shape, axes = case.trainable()[param], flax_axes(case.model)[param]
    if len(shape) > 2:
        raise Unsupported("Optax's Adafactor factors a kernel's two longest axes, so it has other slots")
    longer = max(reversed(axes), key=shape.__getitem__)
    return slot if longer == 1 else _FACTORS[slot]
