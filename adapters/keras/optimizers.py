"""The case's optimizers from keras.optimizers, with their schedule, clip, accumulation and loss scale."""

from collections.abc import Hashable
from typing import Any

import keras
import msgspec
from keras.optimizers import schedules

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Case

from ..unsupported import accepted_arguments, optimizer_translation, refuse_features
from .variables import Tensor, Variable

Optimizer = Any

_MOMENTS = {"exp_avg": "momentum", "exp_avg_sq": "velocity", "max_exp_avg_sq": "velocity_hat"}
_MOMENTUM = {"momentum_buffer": "momentum"}

# Each one's class, and what follows the weight's path in the name of each slot's variable.
OPTIMIZERS: dict[type, tuple[str, dict[str, str]]] = {
    spec.SGD: ("SGD", _MOMENTUM),
    spec.Adam: ("Adam", _MOMENTS),
    spec.AdamW: ("AdamW", _MOMENTS),
    spec.Adamax: ("Adamax", {"exp_avg": "momentum", "exp_inf": "norm"}),
    spec.NAdam: ("Nadam", _MOMENTS),
    spec.LAMB: ("Lamb", _MOMENTS),
    spec.Adagrad: ("Adagrad", {"sum": "accumulator"}),
    spec.Adadelta: ("Adadelta", {"square_avg": "accumulated_grad", "acc_delta": "accumulated_delta_var"}),
    spec.RMSprop: ("RMSprop", _MOMENTUM | {"square_avg": "velocity", "grad_avg": "average_gradient"}),
    spec.Adafactor: ("Adafactor", dict.fromkeys(("variance", "row_var", "col_var"), "velocity")),
    spec.Muon: ("Muon", _MOMENTUM),
    spec.Lion: ("Lion", _MOMENTS),
}
_FIXED = {
    "nadam.momentum_decay": "keras.optimizers.Nadam has a fixed momentum schedule",
    "muon.eps": "keras.optimizers.Muon has a fixed eps",
}
# Where Keras spells them otherwise.
_ARGUMENTS = {
    "beta1": "beta_1",
    "beta2": "beta_2",
    "eps": "epsilon",
    "alpha": "rho",
    "beta2_decay": "beta_2_decay",
    "eps2": "epsilon_2",
    "d": "clip_threshold",
}


def applications_per_step(case: Case) -> int:
    """Keras checks each call for overflow, so where a step may be skipped, the loop sums its gradients."""
    return 1 if case.scaler or case.skip_nonfinite else max(len(case.data.micro_batches), 1)


def build_optimizer(
    case: Case, variables: dict[str, Variable], *, remedied: bool
) -> tuple[Optimizer, dict[str, Optimizer]]:
    """The optimizer that the loop calls, and the one inside it that updates each parameter."""
    groups = _groups(case)
    if len(groups) > 1 and isinstance(case.clip, spec.ClipNorm):
        raise Unsupported("each of MultiOptimizer's optimizers clips by the norm of its own gradients")
    owners: dict[str, Optimizer] = {}
    for names in groups:
        decays = {name: _decay(case.optimizer_for(name)) for name in names}
        optimizer = _build(case.optimizer_for(max(names, key=decays.__getitem__)), case, remedied)
        if any(decays.values()):
            optimizer.exclude_from_weight_decay([variables[name] for name in names if not decays[name]])
        owners |= dict.fromkeys(names, optimizer)
    if len(groups) > 1:
        by_variable = {id(variables[name]): owner for name, owner in owners.items()}
        optimizer = keras.optimizers.MultiOptimizer(lambda variable: by_variable[id(variable)])
    if case.scaler:
        optimizer = keras.optimizers.LossScaleOptimizer(
            optimizer, case.scaler.scale, case.scaler.growth_interval
        )
    return optimizer, owners


def _groups(case: Case) -> list[list[str]]:
    """The parameters of each optimizer. One that only lacks the decay is excluded from another's."""
    settings = {name: case.optimizer_for(name) for name in case.trainable()}
    decaying = {msgspec.structs.replace(o, weight_decay=0.0): o for o in settings.values() if _decay(o)}
    groups: dict[Hashable, list[str]] = {}
    for name, o in settings.items():
        # Nadam has one product of momenta in all, and a case can start each parameter from its own.
        alone = isinstance(o, spec.NAdam) and case.start.steps_done
        groups.setdefault(name if alone else decaying.get(o, o), []).append(name)
    return list(groups.values())


def _decay(o: spec.Optimizer) -> float:
    return getattr(o, "weight_decay", 0.0)


def _build(o: spec.Optimizer, case: Case, remedied: bool) -> Optimizer:
    refuse_features(_FIXED, o)
    name, _ = optimizer_translation(o, OPTIMIZERS, keras.optimizers)
    kind = getattr(keras.optimizers, name)
    arguments = accepted_arguments(kind, f"keras.optimizers.{name}", _arguments(o))
    match case.clip:
        case spec.ClipNorm(limit):
            arguments["global_clipnorm"] = limit
        case spec.ClipValue(limit):
            arguments["clipvalue"] = limit
    rate = _rate(o, case.schedule)
    if (count := applications_per_step(case)) > 1:
        arguments["gradient_accumulation_steps"] = count
        if callable(rate) and (remedied or not case.schedule):  # Adagrad's lr_decay is defined per update
            rate = _PerUpdate(rate, count)
    return kind(rate, **arguments)


def _arguments(o: spec.Optimizer) -> dict[str, Any]:
    arguments = {_ARGUMENTS.get(name, name): x for name, x in msgspec.structs.asdict(o).items()}
    del arguments["lr"]
    if not (_decay(o) or isinstance(o, spec.AdamW)):
        arguments["weight_decay"] = None
    match o:
        case spec.NAdam():  # Keras has no choice of either
            del arguments["momentum_decay"], arguments["decoupled_weight_decay"]
        case spec.Adagrad():
            del arguments["lr_decay"]
        case spec.Adafactor():
            arguments["epsilon_1"] = arguments.pop("eps1") ** 2
        case spec.SGD(momentum=momentum) | spec.RMSprop(momentum=momentum) if momentum > 1:
            raise Unsupported("Keras's optimizers refuse a momentum above 1")
        case spec.SGD():
            arguments["momentum"] = float(o.momentum)
        case spec.RMSprop(eps=0):
            raise Unsupported("keras.optimizers.RMSprop refuses an epsilon of 0")
        case spec.Lion(beta1=0):
            raise Unsupported("keras.optimizers.Lion refuses a beta_1 of 0")
        case spec.Muon():
            del arguments["bf16_inside"]  # it only permits
            arguments |= zip(("muon_a", "muon_b", "muon_c"), arguments.pop("ns_coefficients"), strict=True)
            arguments["rms_rate"] = 0.2 if arguments.pop("match_rms_adamw") else None
            arguments["exclude_embeddings"] = False  # the case gives every weight to Muon
    return arguments


def _rate(o: spec.Optimizer, schedule: spec.Schedule | None) -> Any:
    lr = float(o.lr)
    if isinstance(o, spec.Adagrad) and o.lr_decay:
        if schedule:
            raise Unsupported("Adagrad's lr_decay is a schedule in Keras, which takes only one")
        return schedules.InverseTimeDecay(lr, 1, o.lr_decay)
    match schedule:
        case spec.Warmup(steps, start):
            return schedules.PolynomialDecay(lr * start, steps, lr)
        case spec.StepDecay(milestones, gamma) if milestones:
            last_steps = [milestone - 1 for milestone in sorted(milestones)]
            rates = [lr * gamma**passed for passed in range(len(milestones) + 1)]
            return schedules.PiecewiseConstantDecay(last_steps, rates)
        case spec.Cosine(steps, final_lr):
            return schedules.CosineDecay(lr, steps, final_lr / lr if lr else 0.0)
    return lr


class _PerUpdate(schedules.LearningRateSchedule):  # type: ignore[misc]
    """Under accumulation, Keras gives a schedule the number of micro-batches."""

    def __init__(self, schedule: Any, micro_batches: int) -> None:
        self.schedule, self.micro_batches = schedule, micro_batches

    def __call__(self, step: Tensor) -> Tensor:
        return self.schedule(keras.ops.floor_divide(step, self.micro_batches))
