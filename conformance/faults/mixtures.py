"""Faults of a loop with several kinds of optimizer. The first is the case's own."""

import math

from conformance.faults.fault import Fault
from conformance.oracle import loop, update
from conformance.oracle.loop import Tensors
from conformance.spec import Case, ClipNorm


def _is_of_the_first(case: Case, param: str) -> bool:
    return type(case.optimizer_for(param)) is type(case.optimizer)


def _by_kind(case: Case, grads: Tensors) -> list[Tensors]:
    members: dict[type, Tensors] = {}
    for name, g in grads.items():
        members.setdefault(type(case.optimizer_for(name)), {})[name] = g
    return list(members.values())


def _each_clipped_alone(case: Case, grads: Tensors) -> Tensors:
    clipped = (update.clipped.original(case, own) for own in _by_kind(case, grads))
    return grads | {name: g for own in clipped for name, g in own.items()}


def _each_skips_alone(case: Case, grads: Tensors) -> Tensors:
    finite = {name: g for own in _by_kind(case, grads) if not loop.overflowed(own) for name, g in own.items()}
    if not isinstance(case.clip, ClipNorm):
        return update.clipped(case, finite)
    # The joint norm is not finite either, so the clip's factor is 0, or no number.
    has_nan = any(bool(g.xp.any(g.xp.isnan(g.value))) for g in grads.values())
    return {name: g * (math.nan if has_nan else 0.0) for name, g in finite.items()}


FAULTS = {
    "second-optimizer-not-stepped": Fault(
        "of several optimizers, only the first takes its step",
        {
            update.participants: lambda case, _, grads: {
                k: g for k, g in grads.items() if _is_of_the_first(case, k)
            }
        },
        when="case.mixed_optimizers",
    ),
    "second-optimizer-not-scheduled": Fault(
        "of several optimizers, only the first follows the schedule",
        {update.schedule_for: lambda case, param: case.schedule if _is_of_the_first(case, param) else None},
        when="case.mixed_optimizers",
    ),
    "clip-each-optimizer": Fault(
        "each optimizer's gradients are clipped by a norm of their own",
        {update.clipped: _each_clipped_alone},
        when="case.mixed_optimizers",
    ),
    "overflow-skips-one-optimizer": Fault(
        "an overflow skips only the optimizer that has the gradient (as under PyTorch's GradScaler)",
        {update.despite_overflow: _each_skips_alone},
        when="case.mixed_optimizers",
    ),
}
