"""The case's optimizers and schedule, from mlx.optimizers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.optimizers
import msgspec
from mlx.optimizers import optimizers, schedulers

from conformance import spec
from conformance.spec import Case

from ..lacking import accepted, provided

Optimizer = Any  # mlx.optimizers has few annotations

_KINDS: dict[type, str] = {spec.Adadelta: "AdaDelta"}  # where MLX spells them otherwise


def build_groups(case: Case) -> dict[spec.Optimizer, Optimizer]:
    """MLX has no parameter groups, so each of the case's settings gets an optimizer."""
    return {o: _build(o, case) for o in dict.fromkeys(map(case.optimizer_for, case.trainable()))}


def joined(groups: list[Optimizer], by_path: dict[str, Optimizer]) -> Optimizer:
    def is_in(group: Optimizer, path: str, _: mx.array) -> bool:
        return by_path[path] is group

    *others, last = groups
    filters = [partial(is_in, group) for group in others]
    return optimizers.MultiOptimizer(groups, filters) if others else last


def _build(o: spec.Optimizer, case: Case) -> Optimizer:
    name = _KINDS.get(type(o), type(o).__name__)
    kind = provided(mlx.optimizers, name)
    arguments = accepted(kind, f"mlx.optimizers.{name}", _arguments(o))
    # A Python float would become a float32, whatever the weights are.
    lr = mx.array(o.lr, mx.float64 if case.precision == "float64" else mx.float32)
    return kind(_scheduled(o.lr, case.schedule) if case.schedule else lr, **arguments)


def _arguments(o: spec.Optimizer) -> dict[str, Any]:
    arguments = msgspec.structs.asdict(o)
    del arguments["lr"]
    if "beta1" in arguments:
        arguments["betas"] = [arguments.pop("beta1"), arguments.pop("beta2")]
    match o:
        case spec.Adam():
            arguments["bias_correction"] = True
        case spec.Adafactor():
            arguments |= {
                "eps": (arguments.pop("eps1") ** 2, arguments.pop("eps2")),
                "clip_threshold": arguments.pop("d"),
                "decay_rate": arguments.pop("beta2_decay"),
                "relative_step": False,  # or the rate is 0.01, whatever is given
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
