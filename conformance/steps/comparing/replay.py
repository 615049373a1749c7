"""Runs the oracle's optimizer over a recording's own gradients.

Each step starts from the recorded weights, so errors do not compound. The slots are carried along,
which saves recording them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from conformance.faults.fault import Fault, planted
from conformance.oracle import update
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.ensemble import Estimate, spread
from conformance.oracle.loop import clip_by_norm, clip_by_value
from conformance.oracle.tensor import Tensor, constant
from conformance.spec import Array, Arrays, ClipNorm, ClipValue
from conformance.spec.precision import Precision
from conformance.steps.comparing.plan import StepPlan

Key = tuple[str, int, str]  # the parameter, the step, and "" for the weight or else a slot's name


@dataclass(frozen=True)
class Track:
    """Some elements of one parameter, through every step."""

    name: str
    where: Array  # their flat indices
    weights: list[Array]  # at the start, and after each step
    grads: list[Array]
    slots: Arrays  # at the start
    reported: list[Arrays]  # the slots after each step, where the user passed them


def expect(
    tracks: Sequence[Track], steps: Sequence[StepPlan], faults: Sequence[Fault] = (), *, bounded: bool = True
) -> dict[Key, Estimate]:
    def run(alike: list[Track], arithmetic: Arithmetic) -> dict[Key, Tensor]:
        arithmetic = arithmetic.for_update()
        factors = [clip_factors(step, arithmetic, faults) for step in steps]
        replays = (replay(track, steps, factors, arithmetic, faults) for track in alike)
        return {key: x for each in replays for key, x in each.items()}

    found: dict[Key, Estimate] = {}
    for dtype in dict.fromkeys(track.weights[0].dtype.name for track in tracks):
        alike = [track for track in tracks if track.weights[0].dtype.name == dtype]
        largest = max(track.where.size for track in alike)
        found |= spread(Precision(dtype, dtype, dtype), largest, partial(run, alike), bounded=bounded)
    return found


def clip_factors(step: StepPlan, arithmetic: Arithmetic, faults: Sequence[Fault] = ()) -> dict[str, Tensor]:
    """What clipping by norm multiplies each gradient by. A gradient's norm stands in for it."""
    if not isinstance(step.clip, ClipNorm):
        return {}
    lengths = {name: constant(np.array([x]), arithmetic) for name, x in step.norms.items() if x}
    if not lengths or (step.handed is not None and step.handed_rightly):
        return dict.fromkeys(lengths, constant(step.handed or 1.0, arithmetic) * 1)
    with planted(faults, step.clip) as clip:
        clipped = clip_by_norm(clip, lengths)
    # Only PyTorch and MegEngine sum in one long run, and their factor is seen. The others' error grows as √n.
    terms = math.isqrt(step.terms) if step.due_factor < 1 else 0
    rounding = Tensor(arithmetic.rounded(arithmetic.value(1.0), terms), arithmetic)
    return {name: (x / lengths[name]).reshape() * rounding for name, x in clipped.items()}


def replay(
    track: Track,
    steps: Sequence[StepPlan],
    factors: Sequence[dict[str, Tensor]],
    arithmetic: Arithmetic,
    faults: Sequence[Fault] = (),
) -> dict[Key, Tensor]:
    slots = {name: constant(x, arithmetic) for name, x in track.slots.items()}
    found: dict[Key, Tensor] = {}
    for index, (step, factor) in enumerate(zip(steps, factors, strict=True)):
        w = constant(track.weights[index], arithmetic)
        if group := step.groups.get(track.name):
            with planted(faults, group.optimizer) as optimizer:
                g = constant(track.grads[index], arithmetic)
                g = g * factor[track.name] if track.name in factor else g
                g = clip_by_value(step.clip, g) if isinstance(step.clip, ClipValue) else g
                o = update.settings_of(optimizer, arithmetic)
                o.lr = _scheduled(optimizer.lr, group.base_lr, arithmetic)
                memory = update.memory_of(optimizer, w, slots)
                w, changed = update.apply(type(optimizer), o, w, g, memory)
            slots = memory.slots | changed | ({"step": w.lift(memory.t)} if "step" in memory.slots else {})
            found |= {(track.name, index + 1, x): slots[x] for x in track.reported[index] if x in slots}
        found[track.name, index + 1, ""] = w
    return found


def _scheduled(lr: float, base_lr: float, arithmetic: Arithmetic) -> Tensor:
    """Optax computes a schedule in float32 whatever the weights are, and as a difference from its peak."""
    peak = arithmetic.value(max(lr, base_lr))
    return Tensor(arithmetic.value(lr) + (arithmetic.rounded(peak, 0, "float32") - peak), arithmetic)
