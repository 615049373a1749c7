"""Where Optax keeps the spec's slots. It works on a state whose leaves are NumPy arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Array, Arrays, Case, State

from ..optimizers import schedule_counter
from .layouts import flax_axes, from_flax, to_flax
from .optimizers import SLOT_FIELDS

_FIELDS = {field for fields in SLOT_FIELDS.values() for field in fields.values()}
_FACTORS = {"row_var": "col_var", "col_var": "row_var"}


class _SlotField(NamedTuple):
    param: str
    slot: str
    field: str
    negated: bool  # optax.rmsprop's momentum comes after the rate, and with it after the minus sign


def read_slots(case: Case, opt_state: Any) -> dict[str, Arrays]:
    axes, given, slots = flax_axes(case.model), case.slots(), dict[str, Arrays]()
    for state in jax.tree.leaves(opt_state, is_leaf=_holds_slots):
        for param, slot, field, negated in _slots_in(case, state):
            x = state.count if slot == "step" else getattr(state, field)[param]
            x = x.reshape(given[param][slot].shape) if slot in _FACTORS else from_flax(x, axes[param])
            slots.setdefault(param, {})[slot] = -x if negated else x
    return slots


def read_counters(opt_state: Any) -> dict[str, float]:
    return schedule_counter(state.count for state in states_in(opt_state, optax.ScaleByScheduleState))


def write_state(case: Case, opt_state: Any, given: State) -> Any:
    """What Optax keeps and the spec does not, such as Muon's count, stays as `init` made it."""
    axes, schedule = flax_axes(case.model), optax.ScaleByScheduleState

    def written(state: Any) -> Any:
        if isinstance(state, schedule):
            return state._replace(count=np.int32(given.counters["schedule_step"]))
        for param, slot, field, negated in _slots_in(case, state):
            if (x := given.slots.get(param, {}).get(slot)) is None:
                continue
            new: Array = x.ravel() if slot in _FACTORS else to_flax(-x if negated else x, axes[param])
            value = np.int32(new) if slot == "step" else getattr(state, field) | {param: new}
            state = state._replace(**{field: value})
        return state

    return jax.tree.map(written, opt_state, is_leaf=lambda x: _holds_slots(x) or isinstance(x, schedule))


def states_in(opt_state: Any, kind: type) -> list[Any]:
    leaves = jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _holds_slots(node: Any) -> bool:
    return not _FIELDS.isdisjoint(getattr(node, "_fields", ()))


def _slots_in(case: Case, state: Any) -> Iterator[_SlotField]:
    """Of all that one of Optax's states holds."""
    if not _holds_slots(state):
        return
    per_param = next(value for value in state if isinstance(value, dict))
    for param, slots in case.slots().items():
        if isinstance(per_param[param], optax.MaskedNode):  # another group's
            continue
        o = case.optimizer_for(param)
        fields = SLOT_FIELDS[type(o)] | {"step": "count"}
        for slot in _kept_slots(state, param, {slot for slot in slots if fields.get(slot) in state._fields}):
            field = fields[_factor_in_optax(case, param, slot) if slot in _FACTORS else slot]
            negated = field == "trace" and isinstance(o, spec.RMSprop)
            yield _SlotField(param, slot, field, negated)


def _kept_slots(state: Any, param: str, in_spec: set[str]) -> set[str]:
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
