"""Schedules, clipping, loss scaling and the average of the weights."""

import math
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from conformance.oracle.formula import formula
from conformance.oracle.ops import all_finite, maximum, minimum, rounded, sqrt
from conformance.oracle.optimizers import ema
from conformance.oracle.tensor import Tensor
from conformance.spec import EMA, ClipNorm, ClipValue, Cosine, LossScaler, Phases, Schedule, StepDecay, Warmup

Tensors = dict[str, Tensor]


@formula
def scheduled(schedule: Schedule, lr: Tensor, done: int) -> Tensor:
    """The rate of the step that follows `done` steps."""
    match schedule:
        case Warmup():
            return warmed_up(schedule, lr, done)
        case StepDecay(milestones, gamma):
            return lr * lr.lift(gamma) ** sum(done >= milestone for milestone in milestones)
        case Cosine():
            return annealed(schedule, lr, done)
        case Phases():
            phase, done_in_it = phase_after(schedule, done)
            return scheduled.original(phase, lr, done_in_it)


@formula
def warmed_up(warmup: Warmup, lr: Tensor, done: int) -> Tensor:
    return lr * (lr.lift(warmup.start) + lr.lift(1 - warmup.start) * min(done / warmup.steps, 1))


@formula
def annealed(schedule: Cosine, lr: Tensor, done: int) -> Tensor:
    angle = math.pi * done / schedule.steps
    slip = lr.lift(angle) * 1 - angle  # the angle's rounding, which grows with each period
    cosine = rounded(lr.lift(math.cos(angle)) - slip * math.sin(angle))
    return schedule.final_lr + (lr - schedule.final_lr) * (1 + cosine) / 2


@formula
def phase_after(phases: Phases, done: int) -> tuple[Schedule, int]:
    """The schedule in force, and how many of the steps were its own."""
    index = bisect_right(phases.milestones, done)
    return phases.schedules[index], done - (0, *phases.milestones)[index]


@formula
def clip_by_norm(clip: ClipNorm, grads: Tensors) -> Tensors:
    if not grads:
        return grads
    factor = clip_factor(clip.limit, joint_norm(list(grads.values())))
    return {name: g * factor for name, g in grads.items()}


@formula
def joint_norm(grads: list[Tensor]) -> Tensor:
    first, *others = (rounded((g * g).sum(), g.size) for g in grads)
    return sqrt(sum(others, first))


@formula
def clip_factor(limit: float, length: Tensor) -> Tensor:
    return minimum(limit / (length + 1e-6), 1)


@formula
def clip_by_value(clip: ClipValue, g: Tensor) -> Tensor:
    limit = g.lift(np.full(g.shape, clip.limit)) * 1  # a product, so that it is rounded as a gradient is
    return minimum(maximum(g, -limit), limit)


@formula
def unscale(g: Tensor, scale: float) -> Tensor:
    return g / scale


@formula
def overflowed(grads: Tensors) -> bool:
    return not all(map(all_finite, grads.values()))


@formula
def rescale(scaler: LossScaler, scale: float, clean_steps: float, overflow: bool) -> tuple[float, float]:
    """The next scale, and the number of clean steps since it last changed."""
    if overflow:
        return scale * scaler.backoff_factor, 0
    if clean_steps + 1 >= scaler.growth_interval:
        return scale * scaler.growth_factor, 0
    return scale, clean_steps + 1


class Average(NamedTuple):
    weights: Tensors
    updates: int


@formula
def blended(settings: EMA, average: Average, weights: Tensors) -> Average:
    """After one more update."""
    if average.updates:
        weights = {name: ema(old, weights[name], settings.decay) for name, old in average.weights.items()}
    return Average(weights, average.updates + 1)
