"""The case's optimizers and schedule, from Optax: its alias, with only the case's arguments set.

What an alias has no argument for, such as coupled decay, is chained ahead of it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from conformance import spec
from conformance.adapter import BadComponent, Unsupported

from ..components import Component
from ..unsupported import translation_of
from .scope import MARK

Transform = Any  # Optax ships no types
Rate = float | Callable[[jax.Array], jax.Array]

_ADAFACTOR_EPS2 = 1e-3


def build_optimizer(o: spec.Optimizer, schedule: spec.Schedule | None, *, remedied: bool) -> Transform:
    name = type(o).__name__
    if type(o) not in _OPTIMIZERS and not any(hasattr(x, name.lower()) for x in (optax, optax.contrib)):
        raise Unsupported(f"Optax has no {name}")
    translation = translation_of(o, _OPTIMIZERS)
    rate = _scheduled(o.lr, schedule, remedied) if schedule else o.lr
    build = translation.remedied if remedied and translation.remedied else translation.build
    return optax.chain(optax.scale(-1.0) if o.maximize else optax.identity(), build(o, rate))


def own_optimizer(component: Component, o: spec.Optimizer, schedule: spec.Schedule | None) -> Transform:
    tx = component.bound(o, 0, lr=_scheduled(o.lr, schedule, False) if schedule else o.lr)()
    if not isinstance(tx, optax.GradientTransformation):
        raise BadComponent(f"{component.name} has to give an optax.GradientTransformation")
    return optax.GradientTransformation(tx.init, jax.named_scope(MARK)(tx.update))


def _scheduled(lr: float, schedule: spec.Schedule, remedied: bool) -> Rate:
    rate: Callable[[jax.Array], jax.Array]
    match schedule:
        case spec.Warmup(steps, start):
            rate = optax.linear_schedule(lr * start, lr, steps)
        case spec.StepDecay(milestones, gamma):
            rate = optax.piecewise_constant_schedule(
                lr, {m: gamma ** milestones.count(m) for m in milestones}
            )
        case spec.Cosine(steps, final_lr):
            rate = optax.cosine_decay_schedule(lr, steps, alpha=final_lr / lr if lr else 0.0)
        case spec.Phases(schedules, milestones):
            rate = optax.join_schedules([_scheduled(lr, phase, False) for phase in schedules], milestones)
    return (lambda count: rate(count.astype(int))) if remedied else rate


def _with_l2(o: Any, *rest: Transform) -> Transform:
    return optax.chain(optax.add_decayed_weights(o.weight_decay), *rest)


def _with_decoupled_decay(o: Any, lr: Rate, direction: Transform) -> Transform:
    """For the two combinations that have no alias."""
    return optax.chain(direction, optax.add_decayed_weights(o.weight_decay), optax.scale_by_learning_rate(lr))


def _sgd(o: spec.SGD, lr: Rate) -> Transform:
    dampen = optax.scale(1 - o.dampening) if o.momentum and o.dampening else optax.identity()
    return _with_l2(o, dampen, optax.sgd(lr, o.momentum or None, o.nesterov))


def _adam(o: spec.Adam, lr: Rate) -> Transform:
    return _with_l2(o, (optax.amsgrad if o.amsgrad else optax.adam)(lr, o.beta1, o.beta2, o.eps))


def _adamw(o: spec.AdamW, lr: Rate) -> Transform:
    if o.amsgrad:
        return _with_decoupled_decay(o, lr, optax.scale_by_amsgrad(o.beta1, o.beta2, o.eps))
    return optax.adamw(lr, o.beta1, o.beta2, o.eps, weight_decay=o.weight_decay)


def _nadam(o: spec.NAdam, lr: Rate) -> Transform:
    if o.decoupled_weight_decay:
        return optax.nadamw(lr, o.beta1, o.beta2, o.eps, weight_decay=o.weight_decay)
    return _with_l2(o, optax.nadam(lr, o.beta1, o.beta2, o.eps))


def _radam(o: spec.RAdam, lr: Rate) -> Transform:
    if o.decoupled_weight_decay:
        return _with_decoupled_decay(o, lr, optax.scale_by_radam(o.beta1, o.beta2, o.eps))
    return _with_l2(o, optax.radam(lr, o.beta1, o.beta2, o.eps))


def _ademamix(o: spec.AdEMAMix, lr: Rate) -> Transform:
    return optax.contrib.ademamix(lr, o.beta1, o.beta2, o.beta3, o.alpha, o.eps, weight_decay=o.weight_decay)


def _adagrad(o: spec.Adagrad, lr: Rate) -> Transform:
    if o.lr_decay:
        raise Unsupported("Optax's Adagrad has no lr_decay, and no schedule of Optax has its shape")
    return _with_l2(o, optax.adagrad(lr, o.initial_accumulator_value, o.eps))


def _rmsprop(o: spec.RMSprop, lr: Rate, **remedies: Any) -> Transform:
    options = {"centered": o.centered, "momentum": o.momentum or None}
    return _with_l2(o, optax.rmsprop(lr, o.alpha, o.eps, **options, **remedies))


def _remedied_rmsprop(o: spec.RMSprop, lr: Rate) -> Transform:
    return optax.chain(_rmsprop(o, 1.0, eps_in_sqrt=False), optax.scale_by_learning_rate(lr, flip_sign=False))


def _rprop(o: spec.Rprop, lr: Rate) -> Transform:
    if callable(lr):
        raise Unsupported("optax.rprop takes no schedule")
    return optax.rprop(lr, o.eta_minus, o.eta_plus, o.min_step, o.max_step)


def _adafactor(o: spec.Adafactor, lr: Rate, **remedies: Any) -> Transform:
    if o.eps2 != _ADAFACTOR_EPS2:
        raise Unsupported(f"optax.adafactor has no argument for eps2, which it fixes at {_ADAFACTOR_EPS2}")
    options = {
        "decay_rate": -o.beta2_decay,
        "clipping_threshold": o.d,
        "weight_decay_rate": o.weight_decay or None,
        "eps": o.eps1**2,
    }
    return optax.adafactor(lr, **options | remedies)


def _remedied_adafactor(o: spec.Adafactor, lr: Rate) -> Transform:
    unit_rate = _adafactor(o, 1.0, min_dim_size_to_factor=1, decay_rate=np.float64(-o.beta2_decay))
    return optax.chain(unit_rate, optax.scale_by_learning_rate(lr, flip_sign=False))


def _muon(o: spec.Muon, lr: Rate) -> Transform:
    options = {"nesterov": o.nesterov, "consistent_rms": 0.2 if o.match_rms_adamw else None}
    return optax.contrib.muon(lr, o.ns_coefficients, o.ns_steps, o.momentum, o.eps, o.weight_decay, **options)


class _Translation(NamedTuple):
    build: Callable[[Any, Rate], Transform]
    slots: dict[str, str]  # the field of Optax's state that holds each
    remedied: Callable[[Any, Rate], Transform] | None = None


_MOMENTS = {"exp_avg": "mu", "exp_avg_sq": "nu", "max_exp_avg_sq": "nu_max"}
_OPTIMIZERS: dict[type, _Translation] = {
    spec.SGD: _Translation(_sgd, {"momentum_buffer": "trace"}),
    spec.Adam: _Translation(_adam, _MOMENTS),
    spec.AdamW: _Translation(_adamw, _MOMENTS),
    spec.Adamax: _Translation(
        lambda o, lr: _with_l2(o, optax.adamax(lr, o.beta1, o.beta2, o.eps)), _MOMENTS | {"exp_inf": "nu"}
    ),
    spec.NAdam: _Translation(_nadam, _MOMENTS),
    spec.RAdam: _Translation(_radam, _MOMENTS),
    spec.LAMB: _Translation(
        lambda o, lr: optax.lamb(lr, o.beta1, o.beta2, o.eps, weight_decay=o.weight_decay), _MOMENTS
    ),
    spec.AdEMAMix: _Translation(_ademamix, {"exp_avg": "m1", "exp_avg_slow": "m2", "exp_avg_sq": "nu"}),
    spec.Adagrad: _Translation(_adagrad, {"sum": "sum_of_squares"}),
    spec.Adadelta: _Translation(
        lambda o, lr: optax.adadelta(lr, o.rho, o.eps, o.weight_decay),
        {"square_avg": "e_g", "acc_delta": "e_x"},
    ),
    spec.RMSprop: _Translation(
        _rmsprop, {"square_avg": "nu", "grad_avg": "mu", "momentum_buffer": "trace"}, _remedied_rmsprop
    ),
    spec.Rprop: _Translation(_rprop, {"prev": "prev_updates", "step_size": "step_sizes"}),
    spec.Adafactor: _Translation(
        _adafactor, {"variance": "v", "row_var": "v_row", "col_var": "v_col"}, _remedied_adafactor
    ),
    spec.Muon: _Translation(_muon, {"momentum_buffer": "mu"}),
    spec.Lion: _Translation(
        lambda o, lr: optax.lion(lr, o.beta1, o.beta2, weight_decay=o.weight_decay), _MOMENTS
    ),
    spec.LBFGS: _Translation(
        lambda o, lr: optax.lbfgs(lr, o.history_size, linesearch=None), {}
    ),  # see lbfgs.py
}
SLOT_FIELDS = {kind: translation.slots for kind, translation in _OPTIMIZERS.items()}
