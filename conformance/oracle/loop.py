"""Schedules, clipping and loss scaling."""

import math

from conformance.oracle.formula import formula
from conformance.oracle.ops import all_finite, maximum, minimum, rounded, sqrt
from conformance.oracle.tensor import Tensor
from conformance.spec import ClipNorm, ClipValue, Cosine, LossScaler, Schedule, StepDecay, Warmup

Tensors = dict[str, Tensor]


@formula
def scheduled(schedule: Schedule, lr: Tensor, done: int) -> Tensor:
    """The rate of the step that follows `done` steps."""
    match schedule:
        case Warmup(steps, start):
            return lr * (lr.lift(start) + lr.lift(1 - start) * min(done / steps, 1))
        case StepDecay(milestones, gamma):
            return lr * lr.lift(gamma) ** sum(done >= milestone for milestone in milestones)
        case Cosine(steps, final_lr):
            cosine = rounded(lr.lift(math.cos(math.pi * done / steps)))
            return final_lr + (lr - final_lr) * (1 + cosine) / 2


@formula
def clip_by_norm(clip: ClipNorm, grads: Tensors) -> Tensors:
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
    limit = g.lift(clip.limit) * 1  # a product, so that the limit is rounded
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
