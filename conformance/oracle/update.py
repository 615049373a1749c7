"""The second half of a step: from the gradients to the new weights, slots, counters and averages."""

import math
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.backward import inject
from conformance.oracle.formula import formula
from conformance.oracle.lbfgs import lbfgs
from conformance.oracle.loop import (
    Average,
    Tensors,
    blended,
    clip_by_norm,
    clip_by_value,
    overflowed,
    rescale,
    scheduled,
)
from conformance.oracle.ops import concat, gather, rounded, where
from conformance.oracle.optimizers import RULES, Memory, Updated
from conformance.oracle.storage import as_moved, as_read, as_written
from conformance.oracle.tables import looked_up, repeats_of_a_bag
from conformance.oracle.tensor import Tensor, constant
from conformance.spec import (
    LBFGS,
    SGD,
    Array,
    Arrays,
    Batch,
    Case,
    ClipNorm,
    ClipValue,
    Optimizer,
    Schedule,
    Shape,
    State,
)
from conformance.spec.layers import sparse_params
from conformance.spec.optimizers import Slot
from conformance.spec.precision import UNIT_ROUNDOFF

_RULES = RULES | {LBFGS: lbfgs}


@dataclass(frozen=True)
class Update:
    params: Tensors
    slots: dict[str, Tensors]
    counters: dict[str, float]
    handed_grads: Tensors  # empty when the step is skipped
    left_grads: Tensors
    averages: Tensors = field(default_factory=dict)


def update(
    case: Case, state: State, grads: Tensors, batch: Batch, arithmetic: Arithmetic, rank: int = 0
) -> Update:
    arithmetic = arithmetic.for_update()
    grads = {name: Tensor(g.value, arithmetic) for name, g in grads.items()}
    if not scales_exactly(state.counters):  # so a gradient is unscaled only to within a rounding
        grads = {name: g * 1 for name, g in grads.items()}
    params = {name: constant(x, arithmetic) for name, x in state.params.items()}
    slots = {
        param: {name: constant(x, arithmetic) for name, x in held.items()}
        for param, held in slots_in_use(case, state).items()
    }
    overflow = bool(case.scaler or case.skip_nonfinite) and overflowed(grads)
    counters = _count(case, state.counters, overflow)
    if overflow:
        slots, handed = skipped(slots), despite_overflow(case, grads)
    else:
        is_late = batch.injection and batch.injection.after_unscaling
        handed = clipped(case, inject(batch, grads) if is_late else grads)
    new = Update(params, slots, counters, handed, {})
    if handed or not overflow:
        is_one_vector = isinstance(case.optimizer, LBFGS)
        new = _as_one_vector(case, state, new) if is_one_vector else _one_by_one(case, state, new, batch)
        new = replace(new, params=kept(case, rank, params, new.params))
    if not case.ema:
        return new
    held = {name: constant(x, arithmetic) for name, x in state.averages.items()}
    average = Average(held, int(counters["ema_updates"]))
    average = averaged(case, average, params, None if overflow else new.params)
    return replace(new, counters=counters | {"ema_updates": average.updates}, averages=average.weights)


def _one_by_one(case: Case, state: State, old: Update, batch: Batch) -> Update:
    params, slots = old.params, dict(old.slots)
    new_params, left = dict(params), {}
    sparse = sparse_params(case.model)
    for name, g in participants(case, params, old.handed_grads).items():
        o = _settings(case, name, state.counters, g.arithmetic)
        optimizer = case.optimizer_for(name)
        storage = state.storage.get(name, {})
        held = {slot: as_read(case, storage.get(slot), x) for slot, x in slots.get(name, {}).items()}
        memory = memory_of(optimizer, params[name], held, o.lr)
        if name in sparse:
            g, memory = _uncoalesced(g, memory, optimizer)
            memory = replace(memory, looked_up=looked_up(case.model, name, batch))
        new_params[name], changed = apply(type(optimizer), o, params[name], g, memory)
        if name in sparse and isinstance(optimizer, SGD):
            terms = memory.looked_up
            if optimizer.momentum:  # it keeps the terms of earlier steps, which may have had more
                terms = max(np.max(terms), repeats_of_a_bag(case, name)) * case.steps
            new_params[name] = _term_by_term(new_params[name], terms)
        if storage:
            new_params[name] = as_moved(case, storage.values(), params[name], new_params[name])
            changed = {slot: as_written(case, storage.get(slot), x) for slot, x in changed.items()}
        counted = {"step": g.lift(memory.t)} if "step" in memory.slots else {}
        slots[name] = memory.slots | counted | changed
        left[name] = left_gradient(o, g, slots[name])
    return replace(old, params=new_params, slots=slots, left_grads=left)


def _as_one_vector(case: Case, state: State, old: Update) -> Update:
    """For L-BFGS. In that vector, a parameter without a gradient has one of zeros."""
    params = {name: old.params[name] for name in case.trainable()}
    first, sparse = next(iter(params)), sparse_params(case.model)
    memories = {name: memory_of(case.optimizer, w, old.slots.get(name, {})) for name, w in params.items()}
    grads = {name: old.handed_grads.get(name) or w.lift(np.zeros(w.shape)) for name, w in params.items()}
    grads |= {
        name: _uncoalesced(grads[name], memories[name], case.optimizer)[0] for name in sparse & grads.keys()
    }

    def joined(parts: Tensors) -> Tensor:
        return concat([x.reshape(*x.shape[: -len(params[name].shape)], -1) for name, x in parts.items()], -1)

    def parted(whole: Tensor) -> Tensors:
        places = np.split(np.arange(w.size), np.cumsum([x.size for x in params.values()])[:-1])
        return {
            name: gather(whole, own.reshape(x.shape)) if whole.shape else whole
            for (name, x), own in zip(params.items(), places, strict=True)
        }

    w, memory = joined(params), memories[first]
    held = {
        slot: joined({name: each[slot] for name, each in memories.items()}) if x.shape else x
        for slot, x in memory.slots.items()
    }
    o = _settings(case, first, state.counters, w.arithmetic)
    moved, changed = apply(LBFGS, o, w, joined(grads), replace(memory, slots=held))
    by_slot = {slot: parted(x) for slot, x in (held | changed).items()}
    slots = {name: {slot: parts[name] for slot, parts in by_slot.items()} for name in params}
    return replace(old, params=old.params | parted(moved), slots=slots, left_grads=old.handed_grads)


def scales_exactly(counters: dict[str, float]) -> bool:
    return math.frexp(counters.get("loss_scale", 1))[0] == 0.5


@formula
def kept_slots(optimizer: Optimizer, shape: Shape) -> dict[str, Slot]:
    """What the optimizer remembers of a parameter. A framework may remember other things than the spec."""
    return optimizer.slots(shape)


def slots_in_use(case: Case, state: State) -> dict[str, Arrays]:
    """The state's slots, without those of the spec that the optimizer does not keep."""
    slots = dict(state.slots)
    for param, shape in case.trainable().items():
        optimizer = case.optimizer_for(param)
        if idle := optimizer.slots(shape).keys() - kept_slots(optimizer, shape).keys():
            slots[param] = {name: x for name, x in slots.get(param, {}).items() if name not in idle}
    return slots


@formula
def skipped(slots: dict[str, Tensors]) -> dict[str, Tensors]:
    return slots


@formula
def despite_overflow(case: Case, grads: Tensors) -> Tensors:
    """The gradients that are applied although some are not finite: none, whichever optimizer has them."""
    return {}


@formula
def averaged(case: Case, average: Average, before: Tensors, after: Tensors | None) -> Average:
    """What a step does to the average, given the weights around it. A skipped one has none after it."""
    assert case.ema
    return average if after is None else blended(case.ema, average, after)


@formula
def schedule_for(case: Case, param: str) -> Schedule | None:
    return case.schedule


@formula
def schedule_position(case: Case, updates: int) -> int:
    return updates


@formula
def participants(case: Case, params: Tensors, grads: Tensors) -> Tensors:
    """A parameter without a gradient is left alone: no decay, no momentum, no step counted."""
    return grads


@formula
def apply(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    return _RULES[kind](o, w, -g if o.maximize else g, memory)


@formula
def kept(case: Case, rank: int, old: Tensors, new: Tensors) -> Tensors:
    """The weights that a rank goes on with."""
    return new


@formula
def left_gradient(o: Any, g: Tensor, slots: Tensors) -> Tensor:
    return g


@formula
def restored(state: State) -> State:
    """What a checkpoint gives back."""
    return state


def _count(case: Case, counters: dict[str, float], overflow: bool) -> dict[str, float]:
    counters = dict(counters)
    if case.scaler:
        counters["loss_scale"], counters["growth_tracker"] = rescale(
            case.scaler, counters["loss_scale"], counters["growth_tracker"], overflow
        )
    if case.schedule and not overflow:
        counters["schedule_step"] += 1
    return counters


@formula
def clipped(case: Case, grads: Tensors) -> Tensors:
    match case.clip:
        case ClipNorm():
            return clip_by_norm(case.clip, grads)
        case ClipValue():
            return {name: clip_by_value(case.clip, g) for name, g in grads.items()}
    return grads


def _uncoalesced(g: Tensor, memory: Memory, optimizer: Optimizer) -> tuple[Tensor, Memory]:
    """A sparse gradient holds a repeated row as separate terms, and SGD's momentum inherits them.

    So these two are known only to the rounding of that sum.
    """

    def summed(x: Tensor) -> Tensor:
        return where(abs(x) > 0, rounded(x), x)

    if isinstance(optimizer, SGD):
        memory = replace(memory, slots={name: summed(x) for name, x in memory.slots.items()})
    return summed(g), memory


def _term_by_term(w: Tensor, terms: Array | float) -> Tensor:
    """SGD adds each term of a sparse gradient to the weight by itself, and equal ones round alike."""
    rounding = w.arithmetic.accumulated(w.value, 0) - w.value
    return w.derive(w.value + rounding * w.lift(np.reshape(terms, (-1, 1)) / 8).value)


def _settings(case: Case, param: str, counters: dict[str, float], arithmetic: Arithmetic) -> Any:
    optimizer = case.optimizer_for(param)
    o = settings_of(optimizer, arithmetic)
    if schedule := schedule_for(case, param):
        position = schedule_position(case, int(counters["schedule_step"]))
        lr = scheduled(schedule, _scalar(optimizer.lr, arithmetic), position)
        # PyTorch works each rate out from the one before, in Python's floats.
        o.lr = lr.derive(arithmetic.off_by(lr.value, lr.value * position * UNIT_ROUNDOFF["float64"]))
    return o


def settings_of(optimizer: Optimizer, arithmetic: Arithmetic) -> Any:
    """The optimizer's fields, with each non-zero number as a rounded scalar, as a kernel would hold it."""
    fields = msgspec.structs.asdict(optimizer)
    return SimpleNamespace(
        **{name: _scalar(x, arithmetic) if isinstance(x, float) and x else x for name, x in fields.items()}
    )


def _scalar(value: float, arithmetic: Arithmetic) -> Tensor:
    return Tensor(arithmetic.intermediate(arithmetic.value(value)), arithmetic)


def memory_of(optimizer: Optimizer, w: Tensor, held: Tensors, lr: Tensor | float | None = None) -> Memory:
    """A rate that is kept in a slot starts at `lr`, which a schedule may already have moved."""

    def fresh(slot: Slot) -> Tensor:
        shape = w.shape if slot.shape is None else slot.shape
        if slot.holds == "rate" and lr is not None:
            return w.lift(np.ones(shape)) * lr
        return w.lift(np.full(shape, slot.fresh))

    slots = {name: held.get(name) or fresh(slot) for name, slot in kept_slots(optimizer, w.shape).items()}
    return Memory(slots, t=int(slots["step"].numpy()) + 1 if "step" in slots else 1, fresh=not held)
