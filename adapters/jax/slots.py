"""Where Optax keeps the spec's slots. It works on a state whose leaves are NumPy arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from conformance import spec
from conformance.adapter import BadComponent, Unsupported
from conformance.spec import Arrays, Case, State, Storage

from ..components import Component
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


def read_slots(case: Case, opt_state: Any, component: Component | None) -> dict[str, Arrays]:
    axes, given, slots = flax_axes(case.model), case.slots(), dict[str, Arrays]()
    for state, (param, slot, field, negated) in _all_slots(case, opt_state, component):
        x = getattr(state, field) if slot == "step" else getattr(state, field)[param]
        if component and slot != "step":
            x = np.asarray(_converted(component, component.stored(slot).decode, x, case, param, state))
        x = x.reshape(given[param][slot].shape) if slot in _FACTORS else from_flax(x, axes[param])
        slots.setdefault(param, {})[slot] = -x if negated else x
    return slots


def read_storage(case: Case, opt_state: Any, component: Component | None) -> dict[str, dict[str, Storage]]:
    found: dict[str, dict[str, Storage]] = {}
    for state, (param, slot, field, _) in _all_slots(case, opt_state, component):
        if component and slot != "step":
            stored, leaves = component.stored(slot), jax.tree.leaves(getattr(state, field)[param])
            is_narrow = any(
                x.dtype.itemsize == 1 if stored.bits else x.dtype.name == stored.dtype for x in leaves
            )
            if storage := stored.storage(is_narrow=is_narrow):
                found.setdefault(param, {})[slot] = storage
    return found


def read_counters(case: Case, opt_state: Any, component: Component | None) -> dict[str, float]:
    if component and case.schedule:  # it may call the schedule itself, with any count of its own
        counts = [x for path, x in jax.tree.leaves_with_path(opt_state) if _is_count(path, component)]
        if not counts:
            raise component.missing_slot("step", _field_names(opt_state))
        return schedule_counter(counts)
    return schedule_counter(state.count for state in states_in(opt_state, optax.ScaleByScheduleState))


def write_state(case: Case, opt_state: Any, given: State, component: Component | None) -> Any:
    """What Optax keeps and the spec does not, such as Muon's count, stays as `init` made it."""
    axes, schedule = flax_axes(case.model), optax.ScaleByScheduleState

    def written(state: Any) -> Any:
        if isinstance(state, schedule):
            return state._replace(count=np.int32(given.counters["schedule_step"]))
        for param, slot, field, negated in _slots_in(case, state, component):
            if (x := given.slots.get(param, {}).get(slot)) is None:
                continue
            new: Any = x.ravel() if slot in _FACTORS else to_flax(-x if negated else x, axes[param])
            if component and slot != "step":
                new = _converted(component, component.stored(slot).encode, new, case, param, state)
                new = _like(getattr(state, field)[param], new, component, slot)
            value = np.int32(new) if slot == "step" else getattr(state, field) | {param: new}
            state = state._replace(**{field: value})
        return state

    if component:
        _require_slots(case, opt_state, component)
        done = np.int32(case.start.steps_done if given.slots or case.schedule else 0)
        opt_state = jax.tree.map_with_path(
            lambda path, x: done if _is_count(path, component) else x, opt_state
        )
    return jax.tree.map(
        written, opt_state, is_leaf=lambda x: _holds_slots(x, component) or isinstance(x, schedule)
    )


def _converted(component: Component, how: Any, x: Any, case: Case, param: str, state: Any) -> Any:
    step = getattr(state, component.stored("step").key or "count", None)
    return component.converted(how, x, case.optimizer_for(param), step=step)


def _like(old: Any, new: Any, component: Component, slot: str) -> Any:
    if len({jax.tree.structure(x) for x in (old, new)}) > 1:
        raise BadComponent(
            f"{component.name} keeps {slot} as a {type(old).__name__}; declare its encode and decode"
        )
    return jax.tree.map(lambda held, x: np.asarray(x).astype(held.dtype), old, new)


def _require_slots(case: Case, opt_state: Any, component: Component) -> None:
    found = {(each.param, each.slot) for _, each in _all_slots(case, opt_state, component)}
    for param, slots in case.slots().items():
        for slot in (slot for slot in reversed(slots) if (param, slot) not in found):
            raise component.missing_slot(slot, _field_names(opt_state), " for each parameter")


def _field_names(opt_state: Any) -> list[str]:
    """Of the fields that could be slots: those that hold an array for each parameter, or a count."""
    fields = set()
    for path, x in jax.tree.leaves_with_path(opt_state):
        named = [key for key in path if isinstance(key, jax.tree_util.GetAttrKey)]
        if named and (named[-1] is not path[-1] or not np.ndim(x)):
            fields.add(named[-1].name)
    return sorted(fields - {"measurement"})


def _is_count(path: tuple[Any, ...], component: Component) -> bool:
    return getattr(path[-1], "name", None) in ("count", component.stored("step").key)


def states_in(opt_state: Any, kind: type) -> list[Any]:
    leaves = jax.tree.leaves(opt_state, is_leaf=lambda x: isinstance(x, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _holds_slots(node: Any, component: Component | None) -> bool:
    own = (each.key for slot, each in component.state.items() if slot != "step") if component else ()
    return not {*_FIELDS, *own}.isdisjoint(getattr(node, "_fields", ()))


def _all_slots(case: Case, opt_state: Any, component: Component | None) -> Iterator[tuple[Any, _SlotField]]:
    for state in jax.tree.leaves(opt_state, is_leaf=lambda x: _holds_slots(x, component)):
        yield from ((state, each) for each in _slots_in(case, state, component))


def _slots_in(case: Case, state: Any, component: Component | None) -> Iterator[_SlotField]:
    """Of all that one of Optax's states holds. The count comes first, since a conversion may need it."""
    held = [value for value in state if isinstance(value, dict)] if _holds_slots(state, component) else []
    if not held:
        return
    per_param = held[0]
    renamed = {slot: each.key for slot, each in component.state.items() if each.key} if component else {}
    for param, slots in case.slots().items():
        if isinstance(per_param[param], optax.MaskedNode):  # another group's
            continue
        o = case.optimizer_for(param)
        fields = SLOT_FIELDS.get(type(o), {}) | {"step": "count"} | renamed
        kept = _kept_slots(state, param, {slot for slot in slots if fields.get(slot) in state._fields})
        for slot in sorted(kept, key=lambda slot: slot != "step"):
            field = fields[_factor_in_optax(case, param, slot) if slot in _FACTORS else slot]
            negated = field == "trace" and isinstance(o, spec.RMSprop) and slot not in renamed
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
