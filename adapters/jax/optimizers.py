"""The case's optimizers and schedule, from Optax: its alias where one fits, else a chain of its parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from conformance import spec
from conformance.adapter import Unsupported

from ..lacking import row_for

Transform = Any  # Optax ships no types
Rate = float | Callable[[jax.Array], jax.Array]


def build_optimizer(o: spec.Optimizer, schedule: spec.Schedule | None) -> Transform:
    if isinstance(o, spec.ASGD | spec.RowwiseAdagrad | spec.SparseAdam):
        raise Unsupported(f"Optax has no {type(o).__name__}")
    return optax.chain(
        optax.scale(-1.0) if o.maximize else optax.identity(),
        row_for(o, _OPTIMIZERS)(o, _scheduled(o.lr, schedule) if schedule else o.lr),
    )


def _scheduled(lr: float, schedule: spec.Schedule) -> Rate:
    match schedule:
        case spec.Warmup(steps, start):
            rate = optax.linear_schedule(lr * start, lr, steps)
        case spec.StepDecay(milestones, gamma):
            rate = optax.piecewise_constant_schedule(
                lr, {m: gamma ** milestones.count(m) for m in milestones}
            )
        case spec.Cosine(steps, final_lr):
            rate = optax.cosine_decay_schedule(lr, steps, alpha=final_lr / lr if lr else 0.0)
    return lambda count: rate(count.astype(int))  # an int32 count would make the rate float32, even with x64


def _with_l2(o: Any, *rest: Transform) -> Transform:
    return optax.chain(optax.add_decayed_weights(o.weight_decay), *rest)


def _with_decay(o: Any, lr: Rate, direction: Transform, *, decoupled: bool) -> Transform:
    decay = optax.add_decayed_weights(o.weight_decay)
    parts = (direction, decay) if decoupled else (decay, direction)
    return optax.chain(*parts, optax.scale_by_learning_rate(lr))


def _sgd(o: spec.SGD, lr: Rate) -> Transform:
    dampen = optax.scale(1 - o.dampening) if o.momentum and o.dampening else optax.identity()
    return _with_l2(o, dampen, optax.sgd(lr, o.momentum or None, o.nesterov))


def _adam(o: spec.Adam, lr: Rate) -> Transform:
    return _with_l2(o, (optax.amsgrad if o.amsgrad else optax.adam)(lr, o.beta1, o.beta2, o.eps))


def _adamw(o: spec.AdamW, lr: Rate) -> Transform:
    if o.amsgrad:
        return _with_decay(o, lr, optax.scale_by_amsgrad(o.beta1, o.beta2, o.eps), decoupled=True)
    return optax.adamw(lr, o.beta1, o.beta2, o.eps, weight_decay=o.weight_decay)


class IdleSlots(NamedTuple):
    """Optax's NAdam has no momentum schedule, so the spec's slot for one is only carried along."""

    mu_product: Any


def _nadam(o: spec.NAdam, lr: Rate) -> Transform:
    carry = optax.GradientTransformation(
        lambda params: IdleSlots(jax.tree.map(lambda _: jnp.ones(()), params)),
        lambda updates, state, params=None: (updates, state),
    )
    direction = optax.scale_by_adam(o.beta1, o.beta2, o.eps, nesterov=True)
    return optax.chain(carry, _with_decay(o, lr, direction, decoupled=o.decoupled_weight_decay))


def _radam(o: spec.RAdam, lr: Rate) -> Transform:
    return _with_decay(
        o, lr, optax.scale_by_radam(o.beta1, o.beta2, o.eps), decoupled=o.decoupled_weight_decay
    )


def _adagrad(o: spec.Adagrad, lr: Rate) -> Transform:
    if o.lr_decay:
        raise Unsupported("Optax's Adagrad has no lr_decay, and no schedule of Optax has its shape")
    return _with_l2(o, optax.adagrad(lr, o.initial_accumulator_value, o.eps))


def _rmsprop(o: spec.RMSprop, lr: Rate) -> Transform:
    # optax.rmsprop has these parts too, but takes its momentum after the rate.
    scale = optax.scale_by_stddev if o.centered else optax.scale_by_rms
    momentum = optax.trace(o.momentum) if o.momentum else optax.identity()
    return _with_l2(o, scale(o.alpha, o.eps, eps_in_sqrt=False), momentum, optax.scale_by_learning_rate(lr))


def _rprop(o: spec.Rprop, lr: Rate) -> Transform:
    if callable(lr):
        raise Unsupported("optax.rprop takes no schedule")
    return optax.rprop(lr, o.eta_minus, o.eta_plus, o.min_step, o.max_step)


def _adafactor(o: spec.Adafactor, lr: Rate) -> Transform:
    # optax.adafactor has these parts too, but fixes eps2, and does not multiply its decay by the rate.
    exponent = np.float64(-o.beta2_decay)  # a Python float would leave the power in float32, even with x64
    direction = optax.chain(
        optax.scale_by_factored_rms(decay_rate=exponent, min_dim_size_to_factor=1, epsilon=o.eps1**2),
        optax.clip_by_block_rms(o.d),
        optax.scale_by_param_block_rms(o.eps2),
    )
    return _with_decay(o, lr, direction, decoupled=True)


def _muon(o: spec.Muon, lr: Rate) -> Transform:
    options = {"nesterov": o.nesterov, "consistent_rms": 0.2 if o.match_rms_adamw else None}
    return optax.contrib.muon(lr, o.ns_coefficients, o.ns_steps, o.momentum, o.eps, o.weight_decay, **options)


_OPTIMIZERS: dict[type, Callable[[Any, Rate], Transform]] = {
    spec.SGD: _sgd,
    spec.Adam: _adam,
    spec.AdamW: _adamw,
    spec.Adamax: lambda o, lr: _with_l2(o, optax.adamax(lr, o.beta1, o.beta2, o.eps)),
    spec.NAdam: _nadam,
    spec.RAdam: _radam,
    spec.LAMB: lambda o, lr: optax.lamb(lr, o.beta1, o.beta2, o.eps, weight_decay=o.weight_decay),
    spec.Adagrad: _adagrad,
    spec.Adadelta: lambda o, lr: optax.adadelta(lr, o.rho, o.eps, o.weight_decay),
    spec.RMSprop: _rmsprop,
    spec.Rprop: _rprop,
    spec.Adafactor: _adafactor,
    spec.Muon: _muon,
    spec.Lion: lambda o, lr: optax.lion(lr, o.beta1, o.beta2, weight_decay=o.weight_decay),
}
