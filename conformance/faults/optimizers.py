"""Faults of optimizers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, get_args

import msgspec
import numpy as np

from conformance import spec
from conformance.faults.fault import Change, Fault, setting
from conformance.oracle import optimizers as rules
from conformance.oracle import update
from conformance.oracle.loop import Tensors
from conformance.oracle.ops import concat, maximum, mean, norm, sign, sqrt, where
from conformance.oracle.optimizers import Memory, Updated, debiased, ema
from conformance.oracle.tensor import Tensor
from conformance.spec.base import Spec
from conformance.spec.optimizers import Slot

Apply = Callable[[type, Any, Tensor, Tensor, Memory], Updated]

_apply = update.apply.original
_ANY = spec.Optimizer.__args__
# Adam has a fault of its own for decoupled decay
_ADAPTIVE = ("adamax", "nadam", "lamb", "adagrad", "adadelta", "rmsprop", "adafactor")


def _with(o: Any, **changes: Any) -> Any:
    return SimpleNamespace(**vars(o) | changes)


def _weight(change: Callable[[Tensor, Tensor], Tensor]) -> Apply:
    """Makes the new weight a function of the old one and the right one."""

    def apply(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
        new, slots = _apply(kind, o, w, g, memory)
        return change(w, new), slots

    return apply


def _of(wrong: Apply, *kinds: type) -> Apply:
    """Leaves the other optimizers of a case alone."""
    return lambda kind, *rest: (wrong if kind in kinds else _apply)(kind, *rest)


def _tail_skipped(old: Tensor, new: Tensor) -> Tensor:
    in_a_vector = np.arange(old.size).reshape(old.shape) < old.size // 16 * 16
    return where(old.lift(in_a_vector), new, old)


def _as_kind(old: type, new: type) -> Change:
    def change(part: Spec) -> Spec:
        return new(**msgspec.structs.asdict(part)) if type(part) is old and part.weight_decay else part  # type: ignore[attr-defined]

    return change


def _slots_not_kept(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    return _apply(kind, o, w, g, memory)[0], {}


def _decay_after_step(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    new, slots = _apply(kind, _with(o, weight_decay=0.0), w, g, memory)
    return rules.decayed(new, o.lr, o.weight_decay), slots


def _vectors_not_decayed(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    return _apply(kind, _with(o, weight_decay=0.0) if len(w.shape) < 2 else o, w, g, memory)


def _maximize_flips_decay(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    return _apply(kind, _with(o, weight_decay=-getattr(o, "weight_decay", 0.0)), w, g, memory)


def _decay_before_step(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    w = rules.decayed(w, o.lr, getattr(o, "weight_decay", 0.0))
    return _apply(kind, _with(o, weight_decay=0.0), w, g, memory)


def _adafactor_decay_scaled(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    decay = o.weight_decay * rules.relative_step(o, w, memory.t) / o.lr
    return _apply(kind, _with(o, weight_decay=decay), w, g, memory)


def _muon_decay_coupled(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    return _apply(kind, _with(o, weight_decay=0.0), w, rules.with_l2(g, w, o.weight_decay), memory)


def _muon_momentum_summed(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    as_mean = {"momentum_buffer": memory["momentum_buffer"] * (1 - o.momentum)}
    new, slots = _apply(kind, o, w, g, Memory(memory.slots | as_mean, memory.t, memory.fresh))
    return new, {"momentum_buffer": slots["momentum_buffer"] / (1 - o.momentum)}


def _stale_momentum(o: spec.SGD, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    new, slots = rules.sgd.original(o, w, g, memory)
    return w - o.lr * memory["momentum_buffer"] if o.momentum else new, slots  # a group may have none


def _rate_inside_velocity(o: spec.SGD, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    g = o.lr * rules.with_l2(g, w, o.weight_decay)
    return rules.sgd.original(_with(o, lr=1.0, weight_decay=0.0), w, g, memory)


def _rate_inside_rmsprop_momentum(o: spec.RMSprop, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    if not o.momentum:  # in another group than the one that has it
        return rules.rmsprop.original(o, w, g, memory)
    plain, g = _with(o, momentum=0.0, weight_decay=0.0), rules.with_l2(g, w, o.weight_decay)
    move, slots = rules.rmsprop.original(plain, w * 0, g, memory)
    velocity = o.momentum * memory["momentum_buffer"] - move
    return w - velocity, slots | {"momentum_buffer": velocity}


def _second_moment_centred(o: Any, g: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
    m = ema(memory["exp_avg"], g, o.beta1)
    return m, ema(memory["exp_avg_sq"], (g - m) * (g - m), o.beta2)


def _maximum_after_correction(o: spec.Adam, v: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
    peak = maximum(debiased(v, o.beta2, memory.t), memory["max_exp_avg_sq"])
    return peak * (1 - o.beta2**memory.t), peak


def _adamax_eps_outside(o: spec.Adamax, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    _, slots = rules.adamax.original(_with(o, eps=0.0), w, g, memory)
    return w - o.lr * debiased(slots["exp_avg"], o.beta1, memory.t) / (slots["exp_inf"] + o.eps), slots


def _nadam_constant_momentum(o: spec.NAdam, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    w, g = rules.with_decay(o, w, g, decoupled=o.decoupled_weight_decay)
    m, v = rules.moments(o, g, memory)
    direction = ema(debiased(m, o.beta1, memory.t + 1), debiased(g, o.beta1, memory.t), o.beta1)
    return w - o.lr * direction / rules.adam_denominator(o, v, memory.t), {"exp_avg": m, "exp_avg_sq": v}


class _AfterLamb(Tensor):
    """A weight after LAMB's step, with what it takes to redo that step under another trust ratio."""

    __slots__ = ("direction", "lr")
    direction: Tensor
    lr: Tensor


def _noting_direction(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    new, slots = _apply(kind, o, w, g, memory)
    if kind is not spec.LAMB:
        return new, slots
    noted, m = _AfterLamb(new.value, new.arithmetic), debiased(slots["exp_avg"], o.beta1, memory.t)
    noted.direction = m / rules.adam_denominator(o, slots["exp_avg_sq"], memory.t) + o.weight_decay * w
    noted.lr = o.lr
    return noted, slots


def _one_trust_ratio(case: spec.Case, rank: int, old: Tensors, new: Tensors) -> Tensors:
    def joint_norm(tensors: Iterable[Tensor]) -> Tensor:
        return norm(concat([x.reshape(-1) for x in tensors], 0))

    stepped = {name: w for name, w in new.items() if isinstance(w, _AfterLamb)}
    if not stepped:
        return new
    lengths = joint_norm(old[name] for name in stepped), joint_norm(w.direction for w in stepped.values())
    ratio = rules.trust_ratio(*lengths)
    return new | {name: old[name] - w.lr * ratio * w.direction for name, w in stepped.items()}


def _slow_momentum_corrected(o: spec.AdEMAMix, fast: Tensor, slow: Tensor, t: int) -> Tensor:
    return rules.mixed_momenta.original(o, fast, debiased(slow, o.beta3, t), t)


def _rprop_without_pause(o: spec.Rprop, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    size = rules.rprop.original(o, w, g, memory)[1]["step_size"]
    return w - size * sign(g), {"prev": g, "step_size": size}


def _rprop_remembers_step(o: spec.Rprop, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    new, slots = rules.rprop.original(o, w, g, memory)
    return new, slots | {"prev": slots["step_size"] * sign(slots["prev"])}


def _rprop_limits_changes_only(o: spec.Rprop, size: Tensor, agreement: Tensor) -> Tensor:
    return where(abs(agreement) > 0, rules.rprop_limited.original(o, size, agreement), size * 1)


def _small_matrices_unfactored(optimizer: spec.Optimizer, shape: spec.Shape) -> dict[str, Slot]:
    small = isinstance(optimizer, spec.Adafactor) and len(shape) > 1 and sorted(shape)[-2] < 128
    return optimizer.slots((math.prod(shape),) if small else shape)


def _muon_debiased(o: spec.Muon, g: Tensor, b: Tensor, t: int) -> Tensor:
    if not o.nesterov:
        return debiased(b, o.momentum, t)
    return ema(debiased(b, o.momentum, t + 1), debiased(g, o.momentum, t), o.momentum)


def _slots(kind: type, *, without: str = "", **more: Slot) -> Callable[..., dict[str, Slot]]:
    def kept(o: spec.Optimizer, shape: spec.Shape) -> dict[str, Slot]:
        slots = o.slots(shape)
        return {name: x for name, x in slots.items() if name != without} | more if type(o) is kind else slots

    return kept


def _nesterov_left(o: Any, g: Tensor, slots: Tensors) -> Tensor:
    # Decay and maximize have made a copy by then.
    overwrites = hasattr(o, "dampening") and o.nesterov and not (o.weight_decay or o.maximize)
    return g + o.momentum * slots["momentum_buffer"] if overwrites else g


def _adafactor_eps_added(o: spec.Adafactor, g: Tensor, memory: Memory) -> tuple[Tensor, dict[str, Tensor]]:
    return rules.factored_variance.original(_with(o, eps1=0.0), sqrt(g * g + o.eps1 * o.eps1), memory)


def _asgd_averages_old_weight(o: spec.ASGD, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    new, slots = rules.asgd.original(o, w, g, memory)
    return new, slots | {"ax": memory["ax"] + memory["mu"] * (w - memory["ax"])}


def _noting_weight(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    o.weight = w  # for `left_gradient`, which gets the same settings but no weight
    return _apply(kind, o, w, g, memory)


def _frozen_by_bf16_beta2(kind: type, o: Any, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    new, slots = _apply(kind, o, w, g, memory)
    unmoved = rules.with_decay(o, w, g, decoupled=kind is spec.AdamW)[0]
    return where(w.lift(o.beta2) > 1 - 2**-9, unmoved, new), slots


FAULTS = {
    "step-does-nothing": Fault("the optimizer does not step", {update.participants: lambda *_: {}}),
    "weights-not-written": Fault(
        "the slots move but the weights do not", {update.apply: _weight(lambda old, _: old)}
    ),
    "step-applied-twice": Fault(
        "the update is added twice", {update.apply: _weight(lambda old, new: 2 * new - old)}
    ),
    "vector-tail-skipped": Fault(
        "a vectorised update leaves out the elements after the last full vector of 16",
        {update.apply: _weight(_tail_skipped)},
    ),
    "slots-not-kept": Fault("the optimizer's slots are not written back", {update.apply: _slots_not_kept}),
    "maximize-ignored": Fault(
        "the optimizer minimises though asked to maximise", change=setting(_ANY, maximize=False)
    ),
    "maximize-flips-decay": Fault(
        "maximising turns the weight decay round too",
        {update.apply: _maximize_flips_decay},
        when="sgd.maximize|adam.maximize|adamw.maximize",
    ),
    "maximize-negates-gradient": Fault(
        "maximising negates the gradient in place, and leaves it so",
        {update.left_gradient: lambda o, g, _: -g if o.maximize else g},
        when="|".join(f"{kind.__name__.lower()}.maximize" for kind in get_args(spec.Optimizer)),
    ),
    "adamw-decay-1e-4": Fault(
        "AdamW's weight decay is 1e-4 (Optax's default)", change=setting(spec.AdamW, weight_decay=1e-4)
    ),
    "adamw-decay-coupled": Fault(
        "AdamW adds its decay to the gradient, as Adam does", change=_as_kind(spec.AdamW, spec.Adam)
    ),
    "adam-decay-decoupled": Fault(
        "Adam decays the weight directly, as AdamW does", change=_as_kind(spec.Adam, spec.AdamW)
    ),
    "decay-without-rate": Fault(
        "decoupled weight decay is not multiplied by the rate",
        {rules.decayed: lambda w, _, decay: rules.decayed.original(w, 1.0, decay)},
    ),
    "decay-after-step": Fault(
        "AdamW decays the weight after the step",
        {update.apply: _of(_decay_after_step, spec.AdamW)},
        when="adamw",
    ),
    "decay-doubled": Fault(
        "weight decay is the gradient of λw², which is twice as much",
        {rules.with_l2: lambda g, w, decay: rules.with_l2.original(g, w, 2 * decay)},
    ),
    "vectors-not-decayed": Fault(
        "biases and gains get no weight decay", {update.apply: _vectors_not_decayed}
    ),
    "sgd-decay-outside-momentum": Fault(
        "SGD's weight decay bypasses the momentum",
        {update.apply: _decay_before_step},
        when="sgd.weight_decay",
    ),
    "decay-before-step": Fault(
        "an adaptive optimizer decays the weight directly, and then steps from there (as in Keras)",
        {update.apply: _decay_before_step},
        when="|".join(f"{kind}.weight_decay" for kind in _ADAPTIVE),
    ),
    "nesterov-ignored": Fault(
        "Nesterov momentum is plain momentum", change=setting((spec.SGD, spec.Muon), nesterov=False)
    ),
    "momentum-as-average": Fault(
        "momentum is a running mean of gradients, not their decaying sum",
        change=setting(spec.SGD, lambda o: o.momentum, dampening=lambda o: o.momentum),
    ),
    "first-step-dampened": Fault(
        "dampening applies to the first step too (as in MLX)",
        {rules.sgd: lambda o, w, g, memory: rules.sgd.original(o, w, g, replace(memory, fresh=False))},
        when="sgd.dampening",
    ),
    "momentum-stale": Fault(
        "the step uses the momentum from before this gradient",
        {rules.sgd: _stale_momentum},
        when="sgd.momentum",
    ),
    "rate-inside-velocity": Fault(
        "the velocity holds the rate (as in Keras)", {rules.sgd: _rate_inside_velocity}, when="sgd.momentum"
    ),
    "nesterov-overwrites-gradient": Fault(
        "Nesterov SGD leaves its update direction in the gradient",
        {update.left_gradient: _nesterov_left},
        when="sgd.nesterov",
    ),
    "decay-overwrites-gradient": Fault(
        "SGD leaves its weight decay in the gradient",
        {
            update.apply: _noting_weight,
            update.left_gradient: lambda o, g, _: rules.with_l2(g, o.weight, getattr(o, "weight_decay", 0.0)),
        },
        when="sgd.weight_decay",
    ),
    "no-bias-correction": Fault(
        "moments are not bias-corrected (MLX's default)", {debiased: lambda moment, *_: moment}
    ),
    "bias-correction-one-ahead": Fault(
        "bias correction counts one step too many",
        {debiased: lambda moment, beta, t: debiased.original(moment, beta, t + 1)},
    ),
    "adam-beta2-rounds-to-one": Fault(
        "Adam corrects for a β2 that bf16 has rounded to 1, so only decay moves the weight",
        {update.apply: _of(_frozen_by_bf16_beta2, spec.Adam, spec.AdamW)},
        when="adam|adamw",
    ),
    "betas-swapped": Fault(
        "β1 and β2 are exchanged",
        change=setting((spec.Adam, spec.Lion), beta1=lambda o: o.beta2, beta2=lambda o: o.beta1),
    ),
    "adam-eps-1e-7": Fault("Adam's eps is 1e-7 (Keras's default)", change=setting(spec.Adam, eps=1e-7)),
    "adam-eps-inside-root": Fault(
        "Adam divides by √(v + eps)",
        {rules.adam_denominator: lambda o, v, t: sqrt(debiased(v, o.beta2, t) + o.eps)},
    ),
    "adam-eps-before-correction": Fault(
        "Adam adds eps before it corrects the second moment (as in Keras)",
        {rules.adam_denominator: rules.radam_denominator.original},
    ),
    "second-moment-centred": Fault(
        "the second moment is that of g − m, as in AdaBelief", {rules.moments: _second_moment_centred}
    ),
    "amsgrad-ignored": Fault(
        "AMSGrad's maximum is kept but not used",
        {rules.amsgrad: lambda o, v, memory: (v, rules.amsgrad.original(o, v, memory)[1])},
    ),
    "amsgrad-after-correction": Fault(
        "AMSGrad takes its maximum after bias correction", {rules.amsgrad: _maximum_after_correction}
    ),
    "adamax-eps-outside": Fault(
        "Adamax adds eps to the maximum, not to the gradient", {rules.adamax: _adamax_eps_outside}
    ),
    "nadam-constant-momentum": Fault(
        "NAdam has no momentum schedule",
        {rules.nadam: _nadam_constant_momentum, update.kept_slots: _slots(spec.NAdam, without="mu_product")},
        when="nadam",
    ),
    "nadam-momentum-decay-1": Fault(
        "NAdam's momentum schedule has a decay of 1, not 0.004 (as in Keras)",
        change=setting(spec.NAdam, momentum_decay=1.0),
    ),
    "radam-threshold-4": Fault(
        "RAdam adapts from ρ > 4, as in its paper", {rules.variance_is_tractable: lambda rho: rho > 4}
    ),
    "radam-eps-after-correction": Fault(
        "RAdam adds eps after it corrects the second moment",
        {rules.radam_denominator: rules.adam_denominator.original},
    ),
    "sparse-adam-dense": Fault(
        "SparseAdam moves rows that have no gradient", {rules.touched_rows: lambda g: g.lift(True)}
    ),
    "lamb-no-trust-ratio": Fault(
        "LAMB leaves out its trust ratio", {rules.trust_ratio: lambda norm, _: norm.lift(1.0)}
    ),
    "lamb-one-trust-ratio": Fault(
        "LAMB has one trust ratio for all tensors, not one for each",
        {update.apply: _noting_direction, update.kept: _one_trust_ratio},
        when="lamb",
    ),
    "ademamix-slow-momentum-corrected": Fault(
        "AdEMAMix corrects the bias of its slow momentum too", {rules.mixed_momenta: _slow_momentum_corrected}
    ),
    "ademamix-alpha-6": Fault(
        "AdEMAMix's alpha is 6 (the default of Optax's scale_by_ademamix)",
        change=setting(spec.AdEMAMix, alpha=6.0),
    ),
    "adagrad-eps-inside-root": Fault(
        "Adagrad divides by √(sum + eps)", {rules.adagrad_denominator: lambda total, eps: sqrt(total + eps)}
    ),
    "rowwise-adagrad-sums-squares": Fault(
        "row-wise Adagrad sums a row's squared gradients instead of averaging them",
        {rules.row_square: lambda g: rules.row_square.original(g) * g.shape[-1]},
    ),
    "adagrad-starts-at-0.1": Fault(
        "Adagrad's sum starts at 0.1 (the default of Optax and Keras)",
        change=setting(spec.Adagrad, initial_accumulator_value=0.1),
    ),
    "adadelta-without-rate": Fault(
        "Adadelta has no rate, as in its paper",
        {rules.adadelta: lambda o, *rest: rules.adadelta.original(_with(o, lr=1.0), *rest)},
    ),
    "rmsprop-eps-inside-root": Fault(
        "RMSprop divides by √(v + eps) (Optax's default)",
        {rules.rmsprop_denominator: lambda v, eps: sqrt(v + eps)},
    ),
    "rmsprop-rate-inside-momentum": Fault(
        "RMSprop's momentum holds the rate (as in Keras)",
        {rules.rmsprop: _rate_inside_rmsprop_momentum},
        when="rmsprop.momentum",
    ),
    "rmsprop-not-centred": Fault(
        "centred RMSprop does not subtract the mean", {rules.centred: lambda v, _: v}
    ),
    "rprop-without-pause": Fault(
        "Rprop steps even when the gradient has changed sign", {rules.rprop: _rprop_without_pause}
    ),
    "rprop-remembers-step": Fault(
        "Rprop keeps its last signed step in place of its last gradient", {rules.rprop: _rprop_remembers_step}
    ),
    "rprop-limits-changes-only": Fault(
        "Rprop holds a step size to its limits only when it grows or shrinks",
        {rules.rprop_limited: _rprop_limits_changes_only},
    ),
    "rprop-one-step-late": Fault(
        "Rprop moves the weight by what it remembered from the step before",
        {rules.rprop_step: lambda _, agreement, memory: where(agreement < 0, 0, memory["prev"])},
    ),
    "asgd-averages-old-weight": Fault(
        "ASGD averages the weight from before the step", {rules.asgd: _asgd_averages_old_weight}
    ),
    "adafactor-unclipped": Fault("Adafactor does not clip its update", {rules.clip_rms: lambda u, _: u}),
    "adafactor-absolute-step": Fault(
        "Adafactor's step is not scaled by the parameter's size",
        {rules.relative_step: lambda o, w, _: w.lift(o.lr)},
    ),
    "adafactor-eps-added": Fault(
        "Adafactor adds eps1² to each squared gradient, as in its paper, and has no floor",
        {rules.factored_variance: _adafactor_eps_added},
    ),
    "adafactor-small-unfactored": Fault(
        "Adafactor keeps a whole second moment for a weight without two axes of 128 (Optax's default)",
        {update.kept_slots: _small_matrices_unfactored},
        when="adafactor",
    ),
    "adafactor-shorter-factor": Fault(
        "Adafactor normalises by the mean of its shorter factor, not always by that of the rows",
        {rules.overall_mean: lambda rows, cols: mean(rows, -2) if rows.size < cols.size else mean(cols, -1)},
    ),
    "adafactor-transposed": Fault(
        "Adafactor normalises by the mean of the columns, as it does on a transposed weight (as in Keras)",
        {rules.overall_mean: lambda _, columns: mean(columns, -1)},
    ),
    "adafactor-decay-scaled": Fault(
        "Adafactor's weight decay is scaled by the parameter's size, as its step is (as in MLX)",
        {update.apply: _of(_adafactor_decay_scaled, spec.Adafactor)},
        when="adafactor.weight_decay",
    ),
    "adafactor-rate-uncapped": Fault(
        "Adafactor's rate is not capped at 1/√t",
        {rules.relative_step: lambda o, w, _: o.lr * rules.relative_step.original(_with(o, lr=1.0), w, 1)},
    ),
    "adafactor-rate-ignored": Fault(
        "Adafactor's rate is 0.01, whatever is given (MLX's default)",
        {rules.relative_step: lambda o, w, t: rules.relative_step.original(_with(o, lr=0.01), w, t)},
    ),
    "muon-eps-added": Fault(
        "Muon adds eps to the norm instead of taking the larger of the two",
        {rules.muon_norm: lambda length, eps: length + eps},
    ),
    "muon-eps-added-to-sum": Fault(
        "Muon adds eps to the norm of a decaying sum of gradients, not of their running mean (as in Keras)",
        {rules.muon_norm: lambda length, eps: length + eps},
        change=setting(spec.Muon, eps=lambda o: o.eps * (1 - o.momentum)),
    ),
    "muon-bias-corrected": Fault(
        "Muon counts its steps, and corrects the bias of its momentum (as in Optax)",
        {
            rules.muon_direction: _muon_debiased,
            update.kept_slots: _slots(spec.Muon, step=Slot("count", shape=())),
        },
        when="muon",
    ),
    "muon-decay-coupled": Fault(
        "Muon adds its weight decay to the gradient (as in MLX)",
        {update.apply: _of(_muon_decay_coupled, spec.Muon)},
        when="muon",
    ),
    "muon-momentum-summed": Fault(
        "Muon keeps the decaying sum of its gradients, not their running mean",
        {update.apply: _of(_muon_momentum_summed, spec.Muon)},
        when="muon",
    ),
    "muon-without-gain": Fault(
        "Muon does not scale its step by rows over columns (as in Keras)",
        {
            rules.shape_gain: lambda o, *shape: (
                rules.shape_gain.original(o, *shape) if o.match_rms_adamw else 1
            )
        },
    ),
    "muon-gain-transposed": Fault(
        "Muon scales its step by columns over rows",
        {rules.shape_gain: lambda _, rows, columns: math.sqrt(max(1, columns / rows))},
    ),
    "lion-steps-by-new-momentum": Fault(
        "Lion takes the sign of its updated momentum", change=setting(spec.Lion, beta1=lambda o: o.beta2)
    ),
}
