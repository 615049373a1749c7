"""Chooses the elements of a parameter that get the ensemble's bound.

Thirty-two noisy runs over every element of a real model would take minutes. So every element is
replayed exactly, once, and the bound is worked out for the worst of each block and for an even spread.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from conformance import spec
from conformance.frameworks.watcher import OPTAX_SLOTS
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.tensor import Tensor as Exact
from conformance.spec.precision import UNIT_ROUNDOFF
from conformance.steps.comparing.plan import Plan, StepPlan
from conformance.steps.comparing.replay import Track, clip_factors, replay
from conformance.tensors.tensor import CHUNK, Array, LazyTensor, Tensors
from conformance.tensors.values import divided

_CHUNK = 1 << 15  # float64 elements, so that an update's temporaries stay in a core's cache
_BLOCKS = 64


def needs_whole(plan: Plan, name: str) -> bool:
    return not all(step.groups[name].optimizer.elementwise for step in plan.steps if name in step.groups)


def sample(plan: Plan, *, thorough: bool) -> Iterator[Track]:
    """Without `thorough`, the even spread alone."""
    factors = [clip_factors(step, Arithmetic()) for step in plan.steps]
    for name in plan.names:
        start = plan.recording.start[name]
        if not start.size or start.dtype.name not in UNIT_ROUNDOFF:
            continue
        if needs_whole(plan, name) or start.size <= 2 * _BLOCKS:
            yield _track(plan, name, np.arange(start.size), LazyTensor.load)
            continue
        where = np.linspace(0, start.size - 1, _BLOCKS).astype(np.int64)
        if thorough:
            where = np.unique(np.concatenate([where, *_worst(plan, name, factors)]))
        yield _track(plan, name, where, partial(_gather, where))


def _worst(plan: Plan, name: str, factors: list[dict[str, Exact]]) -> Iterator[Array]:
    start = plan.recording.start[name]
    block = min(-(-start.size // _BLOCKS), _CHUNK)
    for first, end in start.spans(_CHUNK):
        track = _track(plan, name, np.empty(0), partial(_run, first, end))
        for (_, number, slot), expected in replay(track, plan.steps, factors, Arithmetic()).items():
            due = expected.numpy()
            observed = track.reported[number - 1][slot] if slot else track.weights[number]
            move = due if slot else due - track.weights[number - 1]
            # Rounding goes with the size of the value and of a typical move.
            size = np.abs(due)
            size += math.sqrt(np.einsum("i,i", move, move) / move.size) + 1e-300
            scores = np.abs(observed - due)
            scores /= size
            yield np.array(
                [first + at + scores[at : at + block].argmax() for at in range(0, scores.size, block)]
            )


def _track(plan: Plan, name: str, where: Array, read: Callable[[LazyTensor], Array]) -> Track:
    steps = plan.recording.steps[: len(plan.steps)]
    weights = [read(x[name]) for x in (plan.recording.start, *(step.after for step in steps))]
    grads = [step.stored.get(f"grad/{name}") for step in steps]
    reported = [
        {slot: step.stored.get(f"slot/{name}/{slot}") for slot in _comparable(each, name)}
        for step, each in zip(steps, plan.steps, strict=True)
    ]
    shape = plan.recording.start[name].shape
    return Track(
        name,
        where,
        weights,
        [read(grad) if grad else np.zeros_like(weights[0]) for grad in grads],
        dict(_starting_slots(plan, name, read)),
        [
            {
                slot: read(x)
                for slot, x in held.items()
                if x and x.shape == shape and x.dtype == weights[0].dtype
            }
            for held in reported
        ],
    )


def _starting_slots(
    plan: Plan, name: str, read: Callable[[LazyTensor], Array]
) -> Iterator[tuple[str, Array]]:
    """One that does not fit is left out. The reference is then seen not to follow its own replay."""
    shape = plan.recording.start[name].shape
    optimizer = next((step.groups[name].optimizer for step in plan.steps if name in step.groups), None)
    for slot, x in _in_own_terms(plan.slots[name], optimizer).items():
        is_factor = len(x.shape) == len(shape) and all(
            a in (1, b) for a, b in zip(x.shape, shape, strict=True)
        )
        if slot == "step":
            if x.size == 1 and 0 <= x.load().item() < 2**63:
                yield slot, x.load().reshape(())
        elif x.shape == shape:
            yield slot, read(x)
        elif not x.shape or (is_factor and needs_whole(plan, name)):
            yield slot, x.load()


def _in_own_terms(slots: Tensors, optimizer: spec.Optimizer | None) -> Tensors:
    """Optax gives every optimizer's moments Adam's names, or names of its own."""
    names = {OPTAX_SLOTS[x]: slot for x, slot in optimizer.slot_aliases.items()} if optimizer else {}
    if slots.keys().isdisjoint(names):
        return slots
    slots = {names.get(name, name): x for name, x in slots.items()}
    if isinstance(optimizer, spec.RMSprop) and "momentum_buffer" in slots:  # there it follows the rate
        slots["momentum_buffer"] = divided(slots["momentum_buffer"], -optimizer.lr)
    return slots


def _comparable(step: StepPlan, name: str) -> tuple[str, ...]:
    """The slots that mean the same in Optax as here."""
    optimizer = step.groups[name].optimizer if name in step.groups else None
    if isinstance(optimizer, spec.Adam):
        return "exp_avg", "exp_avg_sq"
    return ("momentum_buffer",) if isinstance(optimizer, spec.SGD) else ()


def _run(first: int, end: int, tensor: LazyTensor) -> Array:
    return tensor.read(first, end)


def _gather(where: Array, tensor: LazyTensor) -> Array:
    """With as many axes as the tensor, since some faults tell vectors from matrices."""
    if tensor.size <= CHUNK:
        values = tensor.read(0, tensor.size)[where]
    else:
        values = np.concatenate([tensor.read(index, index + 1) for index in where.tolist()])
    return values.reshape((1,) * (len(tensor.shape) - 1) + (-1,))
