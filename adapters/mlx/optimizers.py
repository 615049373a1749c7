"""The case's optimizers, their slots and their schedule, from mlx.optimizers."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from operator import getitem
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.optimizers
from mlx.optimizers import optimizers, schedulers

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Array, Case

from .. import helpers
from ..optimizers import torch_style_arguments
from ..unsupported import accepted_arguments, optimizer_translation, refuse_features
from .arrays import Axes, to_mlx, to_numpy

Optimizer = Any  # mlx.optimizers has few annotations


class _Translation(NamedTuple):
    name: str  # in mlx.optimizers
    slots: dict[str, str]  # the key of each in a parameter's state
    remedies: Mapping[str, bool] = {}


_MOMENTS = {"exp_avg": "m", "exp_avg_sq": "v"}
_FACTORS = {"variance": "exp_avg_sq", "row_var": "exp_avg_sq_row", "col_var": "exp_avg_sq_col"}
_OPTIMIZERS: dict[type, _Translation] = {
    spec.SGD: _Translation("SGD", {"momentum_buffer": "v"}),
    spec.Adam: _Translation("Adam", _MOMENTS, {"bias_correction": True}),
    spec.AdamW: _Translation("AdamW", _MOMENTS, {"bias_correction": True}),
    spec.Adamax: _Translation("Adamax", {"exp_avg": "m", "exp_inf": "v"}),
    spec.Adagrad: _Translation("Adagrad", {"sum": "v"}),
    spec.Adadelta: _Translation("AdaDelta", {"square_avg": "v", "acc_delta": "u"}),
    spec.RMSprop: _Translation("RMSprop", {"square_avg": "v"}),
    spec.Adafactor: _Translation("Adafactor", _FACTORS, {"relative_step": False}),
    spec.Muon: _Translation("Muon", {"momentum_buffer": "v"}),
    spec.Lion: _Translation("Lion", {"exp_avg": "m"}),
}
_FIXED = {
    "muon.ns_coefficients": "mlx.optimizers.Muon has fixed coefficients",
    "muon.eps": "mlx.optimizers.Muon has a fixed eps",
}


def build_groups(case: Case, *, remedied: bool) -> dict[spec.Optimizer, Optimizer]:
    """MLX has no parameter groups, so each of the case's settings gets an optimizer."""
    return {o: _build(o, case, remedied) for o in helpers.groups(case)}


def joined(groups: list[Optimizer], by_path: dict[str, Optimizer]) -> Optimizer:
    def is_in(group: Optimizer, path: str, _: mx.array) -> bool:
        return by_path[path] is group

    *others, last = groups
    filters = [partial(is_in, group) for group in others]
    return optimizers.MultiOptimizer(groups, filters) if others else last


def _build(o: spec.Optimizer, case: Case, remedied: bool) -> Optimizer:
    refuse_features(_FIXED, o)
    name, _, remedies = optimizer_translation(o, _OPTIMIZERS, mlx.optimizers)
    kind = getattr(mlx.optimizers, name)
    arguments = accepted_arguments(kind, f"mlx.optimizers.{name}", _arguments(o))
    rate = _scheduled(o.lr, case.schedule) if case.schedule else o.lr
    if remedied:
        arguments |= remedies
    return kind(_widened(rate) if remedied and case.precision == "float64" else rate, **arguments)


def _widened(rate: float | Callable[[mx.array], mx.array]) -> Any:
    return (lambda step: rate(step.astype(mx.float64))) if callable(rate) else mx.array(rate, mx.float64)


def _arguments(o: spec.Optimizer) -> dict[str, Any]:
    arguments = torch_style_arguments(o)
    del arguments["lr"]
    match o:
        case spec.RMSprop(eps=0) | spec.Adagrad(eps=0) | spec.Adadelta(eps=0):
            raise Unsupported(f"MLX's {type(o).__name__} refuses an eps of 0")
        case spec.Adafactor():
            arguments |= {
                "eps": (o.eps1**2, o.eps2),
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
    raise Unsupported(f"the adapter does not translate {type(schedule).__name__}")


class Slots(NamedTuple):
    """Those of one parameter."""

    optimizer: Optimizer
    kind: type  # the spec's
    path: str
    axes: Axes

    def read(self, slot: str) -> Array:
        if slot == "step":
            return to_numpy(self.optimizer.step)
        state, key = self._find(slot)
        return to_numpy(state[key], self.axes)

    def write(self, slot: str, value: Array) -> None:
        if slot == "step":
            write_step(self.optimizer, int(value))
        else:
            state, key = self._find(slot)
            state[key] = to_mlx(value, self.axes).reshape(state[key].shape)

    def _find(self, slot: str) -> tuple[Any, str]:
        if self.axes and slot in ("row_var", "col_var"):
            raise Unsupported("MLX's Adafactor factors a kernel's width and channels, so it has other slots")
        return reduce(getitem, self.path.split("."), self.optimizer.state), _OPTIMIZERS[self.kind].slots[slot]


def write_step(optimizer: Optimizer, done: int) -> None:
    """One count serves all of an optimizer's parameters, and its schedule."""
    optimizer.state["step"] = mx.array(done, optimizer.step.dtype)
