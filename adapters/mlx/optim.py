"""The case's optimizers and schedule, from mlx.optimizers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.optimizers
import msgspec
from mlx.optimizers import optimizers, schedulers

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Case

from ..lacking import accepted, provided

Optimizer = Any  # mlx.optimizers has few annotations

_KINDS: dict[type, str] = {spec.Adadelta: "AdaDelta"}  # where MLX spells them otherwise
_REMEDIES: dict[type, dict[str, bool]] = {
    spec.Adam: {"bias_correction": True},
    spec.AdamW: {"bias_correction": True},
    spec.Adafactor: {"relative_step": False},
}


def build_groups(case: Case, *, remedied: bool) -> dict[spec.Optimizer, Optimizer]:
    """MLX has no parameter groups, so each of the case's settings gets an optimizer."""
    return {o: _build(o, case, remedied) for o in dict.fromkeys(map(case.optimizer_for, case.trainable()))}


def joined(groups: list[Optimizer], by_path: dict[str, Optimizer]) -> Optimizer:
    def is_in(group: Optimizer, path: str, _: mx.array) -> bool:
        return by_path[path] is group

    *others, last = groups
    filters = [partial(is_in, group) for group in others]
    return optimizers.MultiOptimizer(groups, filters) if others else last


def _build(o: spec.Optimizer, case: Case, remedied: bool) -> Optimizer:
    name = _KINDS.get(type(o), type(o).__name__)
    kind = provided(mlx.optimizers, name)
    arguments = accepted(kind, f"mlx.optimizers.{name}", _arguments(o))
    rate = _scheduled(o.lr, case.schedule) if case.schedule else o.lr
    if remedied:
        arguments |= _REMEDIES.get(type(o), {})
    return kind(_widened(rate) if remedied and case.precision == "float64" else rate, **arguments)


def _widened(rate: float | Callable[[mx.array], mx.array]) -> Any:
    return (lambda step: rate(step.astype(mx.float64))) if callable(rate) else mx.array(rate, mx.float64)


def _arguments(o: spec.Optimizer) -> dict[str, Any]:
    arguments = msgspec.structs.asdict(o)
    del arguments["lr"]
    if "beta1" in arguments:
        arguments["betas"] = [arguments.pop("beta1"), arguments.pop("beta2")]
    match o:
        case spec.RMSprop(eps=0) | spec.Adagrad(eps=0) | spec.Adadelta(eps=0):
            raise Unsupported(f"MLX's {type(o).__name__} refuses an eps of 0")
        case spec.Adafactor():
            arguments |= {
                "eps": (arguments.pop("eps1") ** 2, arguments.pop("eps2")),
                "clip_threshold": arguments.pop("d"),
                "decay_rate": arguments.pop("beta2_decay"),
            }
        case spec.Muon():  # MLX's constants are the first two's defaults, and the third only permits
            del arguments["ns_coefficients"], arguments["eps"], arguments["bf16_inside"]
    return arguments


def _scheduled(lr: float, schedule: spec.Schedule) -> Callable[[mx.array], mx.array]:
    match schedule:
        case spec.Warmup(steps, start):
            return schedulers.linear_schedule(lr * start, lr, steps)
        case spec.Cosine(steps, final_lr):
            return schedulers.cosine_decay(lr, steps, final_lr)
        case spec.StepDecay(milestones, gamma):  # MLX's step_decay has even steps only
            rates = (lr * gamma**passed for passed in range(len(milestones) + 1))
            plateaus = [schedulers.linear_schedule(rate, rate, 1) for rate in rates]
            return schedulers.join_schedules(plateaus, sorted(milestones))
