"""Faults of the loop around the optimizer."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance import spec
from conformance.faults.fault import Fault, setting
from conformance.oracle import backward, loop, update
from conformance.oracle.loop import Tensors
from conformance.oracle.ops import all_finite, largest, maximum, norm, where
from conformance.oracle.optimizers import Memory, Updated, decayed
from conformance.oracle.tensor import Tensor
from conformance.spec import Case, State


def _zeros_for_the_unused(case: Case, params: Tensors, grads: Tensors) -> Tensors:
    return {name: params[name] * 0 for name in case.trainable()} | grads


def _weights_for_the_unused(case: Case, params: Tensors, grads: Tensors) -> Tensors:
    """A weight in place of its gradient marks it for `_only_counted`."""
    return {name: params[name] for name in case.trainable()} | grads


def _only_counted(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    return (w, {}) if g is w else update.apply.original(kind, o, w, g, memory)


def _frozen_decay(case: Case, rank: int, old: Tensors, new: Tensors) -> Tensors:
    lr, decay = case.optimizer.lr, getattr(case.optimizer, "weight_decay", 0.0)
    return new | {name: decayed(w, lr, decay) for name, w in old.items() if name not in case.trainable()}


def _infinite_from_256(grads: list[Tensor]) -> Tensor:
    length = loop.joint_norm.original(grads)
    return where(length < 256, length, np.inf)


def _cosine_stays_at_end(schedule: spec.Cosine, lr: Tensor, done: int) -> Tensor:
    return loop.annealed.original(schedule, lr, min(done, schedule.steps))


def _down_from_the_peak(warmup: spec.Warmup, lr: Tensor, done: int) -> Tensor:
    return lr - lr * (1 - warmup.start) * (1 - lr.lift(min(done, warmup.steps)) / warmup.steps)


def _warmup_inside_cosine(phases: spec.Phases, done: int) -> tuple[spec.Schedule, int]:
    phase, own = loop.phase_after.original(phases, done)
    if isinstance(phase, spec.Cosine):
        phase = spec.Cosine(max(phase.steps - (done - own), 1), phase.final_lr)
    return phase, own


def _each_clipped_alone(clip: spec.ClipNorm, grads: Tensors) -> Tensors:
    return {name: g * loop.clip_factor(clip.limit, norm(g)) for name, g in grads.items()}


def _largest_element(grads: list[Tensor]) -> Tensor:
    peak = grads[0].lift(0.0)
    for g in grads:
        peak = maximum(largest(abs(g).reshape(-1), 0).reshape(), peak)
    return peak


def _skip_is_counted(slots: dict[str, Tensors]) -> dict[str, Tensors]:
    def counted(name: str, x: Tensor) -> Tensor:
        return x.derive(x.value + 1) if name == "step" else x

    return {param: {name: counted(name, x) for name, x in held.items()} for param, held in slots.items()}


def _scale_kept(scaler: spec.LossScaler, scale: float, clean: float, overflow: bool) -> tuple[float, float]:
    return (scale, 0) if overflow else loop.rescale.original(scaler, scale, clean, overflow)


def _count_kept(scaler: spec.LossScaler, scale: float, clean: float, overflow: bool) -> tuple[float, float]:
    new_scale, new_clean = loop.rescale.original(scaler, scale, clean, overflow)
    return new_scale, clean if overflow else new_clean


def _one_element_off(grads: Tensors) -> Tensors:
    name, g = next(iter(grads.items()))
    is_last = np.arange(g.size).reshape(g.shape) == g.size - 1
    return grads | {name: where(g.lift(is_last), 0, g)}


def _step_counts_lost(state: State) -> State:
    slots = {
        param: {name: x * 0 if name == "step" else x for name, x in held.items()}
        for param, held in state.slots.items()
    }
    return replace(state, slots=slots)


def _counter_lost(lost: str, state: State) -> State:
    return replace(state, counters={name: 0 if name == lost else x for name, x in state.counters.items()})


def _statistics_lost(state: State) -> State:
    fresh = {name: np.full_like(x, name.endswith("running_var")) for name, x in state.buffers.items()}
    return replace(state, buffers=fresh)


FAULTS = {
    "gradients-doubled": Fault(
        "the parameters' gradients are twice what they should be",
        {backward.after_backward: lambda grads: {name: 2 * g for name, g in grads.items()}},
    ),
    "backward-twice": Fault(
        "the backward pass runs twice, which doubles the input's gradient too",
        {backward.objective: lambda loss, scale: loss * (2 * scale)},
    ),
    "last-gradient-element-lost": Fault(
        "the last element of the first parameter's gradient is zero",
        {backward.after_backward: _one_element_off},
    ),
    "groups-ignored": Fault(
        "every parameter gets the default group's settings", change=setting(Case, groups=())
    ),
    "unused-parameters-updated": Fault(
        "a parameter without a gradient is updated as if that were zero",
        {update.participants: _zeros_for_the_unused},
        when="unused",
    ),
    "unused-parameters-counted": Fault(
        "a parameter without a gradient is left alone, but its count of steps goes on",
        {update.participants: _weights_for_the_unused, update.apply: _only_counted},
        when="unused",
    ),
    "frozen-parameters-decay": Fault(
        "a frozen parameter still gets weight decay", {update.kept: _frozen_decay}, when="case.frozen"
    ),
    "schedule-ignored": Fault("the rate stays at its base value", {loop.scheduled: lambda _, lr, __: lr}),
    "schedule-one-ahead": Fault(
        "the schedule moves before the optimizer's step",
        {loop.scheduled: lambda schedule, lr, done: loop.scheduled.original(schedule, lr, done + 1)},
    ),
    "cosine-stays-at-end": Fault(
        "after its last step a cosine schedule stays at the final rate (as in Optax)",
        {loop.annealed: _cosine_stays_at_end},
        when="cosine",
    ),
    "warmup-one-ahead": Fault(
        "a warm-up counts its steps from 1, so its first rate is not the one it starts from",
        {loop.warmed_up: lambda warmup, lr, done: loop.warmed_up.original(warmup, lr, done + 1)},
        when="phases",  # alone, it is the whole schedule that is ahead
    ),
    "warmup-down-from-peak": Fault(
        "a warm-up's rate is the peak less a part of it, which cancels while the rate is small (as in Optax)",
        {loop.warmed_up: _down_from_the_peak},
        rounding_only=True,
    ),
    "phase-counts-all-steps": Fault(
        "a later schedule counts from the start of training, and not from its milestone",
        {loop.phase_after: lambda phases, done: (loop.phase_after.original(phases, done)[0], done)},
    ),
    "phase-starts-late": Fault(
        "the next schedule takes over one step after its milestone",
        change=setting(spec.Phases, milestones=lambda phases: tuple(n + 1 for n in phases.milestones)),
    ),
    "cosine-steps-include-warmup": Fault(
        "a cosine's length includes the steps before it (as in optax.warmup_cosine_decay_schedule)",
        {loop.phase_after: _warmup_inside_cosine},
    ),
    "schedule-counts-micro-batches": Fault(
        "under accumulation the schedule moves with every micro-batch (as in Keras)",
        {update.schedule_position: lambda case, done: (done + 1) * len(case.data.micro_batches or [0]) - 1},
        when="data.micro_batches",
    ),
    "step-decay-not-compounded": Fault(
        "each milestone sets the rate from its base value",
        change=setting(spec.StepDecay, milestones=lambda schedule: schedule.milestones[:1]),
    ),
    "no-clipping": Fault("gradients are not clipped", change=setting(Case, clip=None)),
    "clip-each-tensor": Fault(
        "each gradient is clipped by its own norm", {loop.clip_by_norm: _each_clipped_alone}
    ),
    "clip-by-sum-of-norms": Fault(
        "the joint norm is the sum of the tensors' norms",
        {loop.joint_norm: lambda grads: backward.total([norm(g) for g in grads])},
    ),
    "clip-by-largest-element": Fault(
        "the joint norm is the infinity norm", {loop.joint_norm: _largest_element}
    ),
    "clip-norm-overflows": Fault(
        "the squares of the joint norm are summed in fp16, so a norm above 256 clips all gradients to 0",
        {loop.joint_norm: _infinite_from_256},
    ),
    "clip-scales-up": Fault(
        "gradients below the limit are scaled up to it",
        {loop.clip_factor: lambda limit, length: limit / (length + 1e-6)},
    ),
    "clip-without-eps": Fault(
        "clipping adds no 1e-6 to the norm",
        {loop.clip_factor: lambda limit, length: limit / maximum(length, limit)},
    ),
    "clip-one-sided": Fault(
        "clipping by value leaves negative gradients alone",
        {loop.clip_by_value: lambda clip, g: where(g > 0, loop.clip_by_value.original(clip, g), g)},
    ),
    "mean-of-micro-batch-means": Fault(
        "each micro-batch counts the same, whatever its number of labels",
        {backward.shares: lambda weights, rank: [1 / len(weights[rank]) / len(weights)] * len(weights[rank])},
        when="data.micro_batches",
    ),
    "micro-batch-means-summed": Fault(
        "the mean losses of micro-batches are summed",
        {backward.shares: lambda weights, rank: [1 / len(weights)] * len(weights[rank])},
        when="data.micro_batches",
    ),
    "only-last-micro-batch": Fault(
        "gradients are cleared between micro-batches",
        {backward.accumulate: lambda grads: grads[-1]},
        when="data.micro_batches",
    ),
    "gradients-left-scaled": Fault(
        "the loss scale is not divided out", {loop.unscale: lambda g, _: g}, when="lossscaler"
    ),
    "gradients-unscaled-twice": Fault(
        "the loss scale is divided out twice",
        {loop.unscale: lambda g, scale: g / scale / scale},
        when="lossscaler",
    ),
    "overflow-not-skipped": Fault(
        "a step with non-finite gradients is taken", {loop.overflowed: lambda _: False}
    ),
    "overflow-check-misses-nan": Fault(
        "the overflow check sees infinities but no NaN",
        {loop.overflowed: lambda grads: any(bool(g.xp.any(g.xp.isinf(g.value))) for g in grads.values())},
    ),
    "overflow-check-first-tensor": Fault(
        "the overflow check sees one tensor only",
        {loop.overflowed: lambda grads: not all_finite(next(iter(grads.values())))},
    ),
    "skipped-step-counted": Fault(
        "a skipped step advances the optimizer's count", {update.skipped: _skip_is_counted}
    ),
    "scale-never-backs-off": Fault("an overflow leaves the loss scale as it is", {loop.rescale: _scale_kept}),
    "overflow-keeps-growth-count": Fault(
        "an overflow does not restart the count of clean steps", {loop.rescale: _count_kept}
    ),
    "scale-grows-late": Fault(
        "the loss scale grows one clean step late (as Flax's does at the same growth_interval)",
        change=setting(spec.LossScaler, growth_interval=lambda scaler: scaler.growth_interval + 1),
    ),
    "scale-doubles-and-halves": Fault(
        "the loss scale grows and backs off by a factor of 2, whatever is asked for (as in Keras)",
        change=setting(spec.LossScaler, growth_factor=2.0, backoff_factor=0.5),
    ),
    "resume-loses-slots": Fault(
        "a checkpoint does not restore the optimizer's slots",
        {update.restored: lambda state: replace(state, slots={})},
    ),
    "resume-loses-step-count": Fault(
        "a checkpoint does not restore the optimizer's count", {update.restored: _step_counts_lost}
    ),
    "resume-loses-schedule": Fault(
        "a checkpoint does not restore the schedule",
        {update.restored: partial(_counter_lost, "schedule_step")},
    ),
    "resume-loses-growth-count": Fault(
        "a checkpoint does not restore the scaler's count of clean steps",
        {update.restored: partial(_counter_lost, "growth_tracker")},
    ),
    "resume-loses-buffers": Fault(
        "a checkpoint does not restore running statistics", {update.restored: _statistics_lost}
    ),
}
