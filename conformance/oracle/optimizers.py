"""Optimizers. Each takes its settings o, a weight w, its gradient g and the memory of earlier steps,
and gives the new weight and slots."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance import spec
from conformance.oracle.formula import formula
from conformance.oracle.ops import maximum, mean, mean_square, minimum, norm, rounded, sign, sqrt, where
from conformance.oracle.tensor import Tensor
from conformance.spec import Array
from conformance.spec.optimizers import AdamLike
from conformance.spec.precision import UNIT_ROUNDOFF

_LEAST_NORMAL = 2.0**-126  # of float32


@dataclass(frozen=True)
class Memory:
    slots: dict[str, Tensor]
    t: int  # the number of this step, from 1, where the optimizer counts steps
    fresh: bool
    looked_up: Array | float = 0.0  # how often a sparse gradient holds each row, even as zeros

    def __getitem__(self, slot: str) -> Tensor:
        return self.slots[slot]


Updated = tuple[Tensor, dict[str, Tensor]]


def ema(old: Tensor, new: Tensor, keep: float) -> Tensor:
    # Written as PyTorch's lerp: this rounds at least as much as keep * old + (1 - keep) * new.
    return old + (1 - keep) * (new - old)


def ema_of_squares(old: Tensor, new: Tensor, keep: float) -> Tensor:
    return maximum(ema(old, new, keep), 0)  # noise could take an fp16 mean that underflows below 0


@formula
def with_l2(g: Tensor, w: Tensor, weight_decay: float) -> Tensor:
    return g + weight_decay * w if weight_decay else g


@formula
def decayed(w: Tensor, lr: float, weight_decay: float) -> Tensor:
    return w * (1 - lr * weight_decay) if weight_decay else w


def with_decay(o: Any, w: Tensor, g: Tensor, *, decoupled: bool) -> tuple[Tensor, Tensor]:
    return (decayed(w, o.lr, o.weight_decay), g) if decoupled else (w, with_l2(g, w, o.weight_decay))


@formula
def moments(o: AdamLike, g: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
    return ema(memory["exp_avg"], g, o.beta1), ema_of_squares(memory["exp_avg_sq"], g * g, o.beta2)


@formula
def debiased(moment: Tensor, beta: float, t: int) -> Tensor:
    return moment / (1 - beta**t)


@formula
def sgd(o: spec.SGD, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    g = with_l2(g, w, o.weight_decay)
    if not o.momentum:
        return w - o.lr * g, {}
    b = g if memory.fresh else o.momentum * memory["momentum_buffer"] + (1 - o.dampening) * g
    return w - o.lr * (g + o.momentum * b if o.nesterov else b), {"momentum_buffer": b}


def adam(o: spec.Adam, w: Tensor, g: Tensor, memory: Memory, *, decoupled: bool = False) -> Updated:
    w, g = with_decay(o, w, g, decoupled=decoupled)
    m, v = moments(o, g, memory)
    slots = {"exp_avg": m, "exp_avg_sq": v}
    if o.amsgrad:
        v, slots["max_exp_avg_sq"] = amsgrad(o, v, memory)
    return w - o.lr * debiased(m, o.beta1, memory.t) / adam_denominator(o, v, memory.t), slots


@formula
def adam_denominator(o: AdamLike, v: Tensor, t: int) -> Tensor:
    return sqrt(debiased(v, o.beta2, t)) + o.eps


@formula
def amsgrad(o: spec.Adam, v: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
    """The second moment to use, and the one to keep."""
    peak = maximum(v, memory["max_exp_avg_sq"])
    return peak, peak


@formula
def adamax(o: spec.Adamax, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    g = with_l2(g, w, o.weight_decay)
    m = ema(memory["exp_avg"], g, o.beta1)
    u = maximum(o.beta2 * memory["exp_inf"], abs(g) + o.eps)
    return w - o.lr * debiased(m, o.beta1, memory.t) / u, {"exp_avg": m, "exp_inf": u}


@formula
def nadam(o: spec.NAdam, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    w, g = with_decay(o, w, g, decoupled=o.decoupled_weight_decay)
    m, v = moments(o, g, memory)
    mu, mu_next = (o.beta1 * (1 - 0.96 ** (t * o.momentum_decay) / 2) for t in (memory.t, memory.t + 1))
    mu_product = memory["mu_product"] * mu
    direction = mu_next * m / (1 - mu_product * mu_next) + (1 - mu) * g / (1 - mu_product)
    slots = {"exp_avg": m, "exp_avg_sq": v, "mu_product": mu_product}
    return w - o.lr * direction / adam_denominator(o, v, memory.t), slots


def radam(o: spec.RAdam, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    w, g = with_decay(o, w, g, decoupled=o.decoupled_weight_decay)
    m, v = moments(o, g, memory)
    t = memory.t
    rho_max = 2 / (1 - w.lift(o.beta2)) - 1
    rho = rho_max - 2 * t * o.beta2**t / (1 - o.beta2**t)
    rectifier = sqrt((rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho))
    scale = where(variance_is_tractable(rho), rectifier / radam_denominator(o, v, t), 1)
    return w - o.lr * debiased(m, o.beta1, t) * scale, {"exp_avg": m, "exp_avg_sq": v}


@formula
def variance_is_tractable(rho: Tensor) -> Tensor:
    return rho > 5


@formula
def radam_denominator(o: AdamLike, v: Tensor, t: int) -> Tensor:
    return (sqrt(v) + o.eps) / sqrt(v.lift(1 - o.beta2**t))


def sparse_adam(o: spec.SparseAdam, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    m, v = moments(o, g, memory)
    moved = w - o.lr * debiased(m, o.beta1, memory.t) / radam_denominator.original(o, v, memory.t)
    rows, slots = touched_rows(abs(g) + memory.looked_up), {"exp_avg": m, "exp_avg_sq": v}
    return where(rows, moved, w), {name: where(rows, new, memory[name]) for name, new in slots.items()}


@formula
def touched_rows(g: Tensor) -> Tensor:
    return abs(g).sum(-1) > 0


def lamb(o: spec.LAMB, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    m, v = moments(o, g, memory)
    r = debiased(m, o.beta1, memory.t) / adam_denominator(o, v, memory.t) + o.weight_decay * w
    return w - o.lr * trust_ratio(norm(w), norm(r)) * r, {"exp_avg": m, "exp_avg_sq": v}


@formula
def trust_ratio(weight_norm: Tensor, update_norm: Tensor) -> Tensor:
    return where(minimum(weight_norm, update_norm) > 0, weight_norm / update_norm, 1)


def ademamix(o: spec.AdEMAMix, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    m, v = moments(o, g, memory)
    slow = ema(memory["exp_avg_slow"], g, o.beta3)
    direction = mixed_momenta(o, m, slow, memory.t) / adam_denominator(o, v, memory.t)
    slots = {"exp_avg": m, "exp_avg_sq": v, "exp_avg_slow": slow}
    return decayed(w, o.lr, o.weight_decay) - o.lr * direction, slots


@formula
def mixed_momenta(o: spec.AdEMAMix, fast: Tensor, slow: Tensor, t: int) -> Tensor:
    return debiased(fast, o.beta1, t) + o.alpha * slow


def adagrad(o: spec.Adagrad, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    g = with_l2(g, w, o.weight_decay)
    total = memory["sum"] + g * g
    lr = o.lr / (1 + (memory.t - 1) * o.lr_decay)
    return w - lr * g / adagrad_denominator(total, o.eps), {"sum": total}


def rowwise_adagrad(o: spec.RowwiseAdagrad, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    g = g.reshape(w.shape[0], o.column_shards, -1)
    total = memory["sum"].reshape(-1, o.column_shards, 1) + row_square(g)
    step = o.lr * g / adagrad_denominator(total, o.eps)
    return w - step.reshape(*w.shape), {"sum": total.reshape(-1, o.column_shards)}


@formula
def row_square(g: Tensor) -> Tensor:
    # Not `mean`: noise of the size of the other rows could make a faint row's negative.
    return g.derive(g.arithmetic.accumulated((g * g).sum(-1).value, g.shape[-1])) / g.shape[-1]


@formula
def adagrad_denominator(total: Tensor, eps: float) -> Tensor:
    return sqrt(total) + eps


@formula
def adadelta(o: spec.Adadelta, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    g = with_l2(g, w, o.weight_decay)
    v = ema_of_squares(memory["square_avg"], g * g, o.rho)
    delta = sqrt(memory["acc_delta"] + o.eps) / sqrt(v + o.eps) * g
    return w - o.lr * delta, {
        "square_avg": v,
        "acc_delta": ema_of_squares(memory["acc_delta"], delta * delta, o.rho),
    }


@formula
def rmsprop(o: spec.RMSprop, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    g = with_l2(g, w, o.weight_decay)
    slots = {"square_avg": (v := ema_of_squares(memory["square_avg"], g * g, o.alpha))}
    if o.centered:
        slots["grad_avg"] = m = ema(memory["grad_avg"], g, o.alpha)
        v = centred(v, m)
    direction = g / rmsprop_denominator(v, o.eps)
    if o.momentum:
        slots["momentum_buffer"] = direction = o.momentum * memory["momentum_buffer"] + direction
    return w - o.lr * direction, slots


@formula
def centred(v: Tensor, m: Tensor) -> Tensor:
    return maximum(v - m * m, 0)  # in fp16, v may have underflowed and m not


@formula
def rmsprop_denominator(v: Tensor, eps: float) -> Tensor:
    return sqrt(v) + eps


@formula
def rprop(o: spec.Rprop, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    exact = (g * memory["prev"]).value  # even in float32 it may underflow, and lose its sign
    agreement = g.derive(g.arithmetic.off_by(exact, g.xp.abs(g.xp.sign(exact)) * _LEAST_NORMAL))
    factor = where(agreement > 0, o.eta_plus, where(agreement < 0, o.eta_minus, 1))
    size = rprop_limited(o, memory["step_size"] * factor, agreement)
    g = where(agreement < 0, 0, g)
    return w - rprop_step(size * sign(g), agreement, memory), {"prev": g, "step_size": size}


@formula
def rprop_limited(o: spec.Rprop, size: Tensor, agreement: Tensor) -> Tensor:
    return minimum(maximum(size, o.min_step), o.max_step) * 1  # a limit rounds too


@formula
def rprop_step(step: Tensor, agreement: Tensor, memory: Memory) -> Tensor:
    return step


@formula
def asgd(o: spec.ASGD, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    eta, average = memory["eta"], memory["ax"]
    w = w * (1 - o.lambd * eta) - eta * with_l2(g, w, o.weight_decay)
    return w, {
        "ax": average + memory["mu"] * (w - average),
        "eta": w.lift(o.lr / (1 + o.lambd * o.lr * memory.t) ** o.alpha),
        "mu": 1 / maximum(w.lift(memory.t - o.t0), 1),
    }


def adafactor(o: spec.Adafactor, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    v, slots = factored_variance(o, g, memory)
    u = clip_rms(g / sqrt(v), o.d)
    return decayed(w, o.lr, o.weight_decay) - relative_step(o, w, memory.t) * u, slots


@formula
def factored_variance(o: spec.Adafactor, g: Tensor, memory: Memory) -> tuple[Tensor, dict[str, Tensor]]:
    keep = 1 - memory.t**o.beta2_decay
    if "row_var" in memory.slots:
        rows = ema_of_squares(memory["row_var"], mean_square(g, -1), keep)
        columns = ema_of_squares(memory["col_var"], mean_square(g, -2), keep)
        v = _outer(rows, columns) / maximum(overall_mean(rows, columns), o.eps1)
        slots = {"row_var": rows, "col_var": columns}
    else:
        slots = {"variance": (v := ema_of_squares(memory["variance"], g * g, keep))}
    return maximum(v, o.eps1 * o.eps1) * 1, slots  # the floor rounds too


def _outer(rows: Tensor, columns: Tensor) -> Tensor:
    """PyTorch takes it as a matrix product, whose two operands a device may narrow."""
    v, narrowed = rows * columns, rows.arithmetic.products
    return v.derive(v.arithmetic.off_by(v.value, 2 * UNIT_ROUNDOFF[narrowed] * v.value)) if narrowed else v


@formula
def overall_mean(rows: Tensor, columns: Tensor) -> Tensor:
    return mean(rows, -2)


@formula
def relative_step(o: spec.Adafactor, w: Tensor, t: int) -> Tensor:
    return maximum(sqrt(mean_square(w)), o.eps2) * minimum(w.lift(o.lr), 1 / math.sqrt(t))


@formula
def clip_rms(u: Tensor, limit: float) -> Tensor:
    return u / maximum(sqrt(mean_square(u)) / limit, 1)


def muon(o: spec.Muon, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    b = ema(memory["momentum_buffer"], g, o.momentum)
    direction = orthogonalize(o, muon_direction(o, g, b, memory.t))
    w = decayed(w, o.lr, o.weight_decay)
    return w - o.lr * shape_gain(o, *w.shape) * direction, {"momentum_buffer": b}


@formula
def muon_direction(o: spec.Muon, g: Tensor, b: Tensor, t: int) -> Tensor:
    return ema(b, g, o.momentum) if o.nesterov else b


@formula
def shape_gain(o: spec.Muon, rows: int, columns: int) -> float:
    return 0.2 * math.sqrt(max(rows, columns)) if o.match_rms_adamw else math.sqrt(max(1, rows / columns))


@formula
def orthogonalize(o: spec.Muon, x: Tensor) -> Tensor:
    """Newton-Schulz iteration, on the wide one of x and its transpose."""
    if x.shape[0] > x.shape[1]:
        return orthogonalize.original(o, x.T).T

    def narrow(y: Tensor) -> Tensor:
        return rounded(y, x.shape[1], narrowed_to="bfloat16" if o.bf16_inside else y.arithmetic.products)

    a, b, c = o.ns_coefficients
    x = narrow(x / muon_norm(norm(x), o.eps))
    for _ in range(o.ns_steps):
        gram = narrow(x @ x.T)
        x = narrow(a * x + narrow(b * gram + c * (gram @ gram)) @ x)
    return x


@formula
def muon_norm(length: Tensor, eps: float) -> Tensor:
    return maximum(length, eps)


@formula
def lion(o: spec.Lion, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    direction = sign(ema(memory["exp_avg"], g, o.beta1))
    w = decayed(w, o.lr, o.weight_decay)
    return w - o.lr * direction, {"exp_avg": ema(memory["exp_avg"], g, o.beta2)}


RULES: dict[type, Callable[[Any, Tensor, Tensor, Memory], Updated]] = {
    spec.SGD: sgd,
    spec.Adam: adam,
    spec.AdamW: lambda o, w, g, memory: adam(o, w, g, memory, decoupled=True),
    spec.Adamax: adamax,
    spec.NAdam: nadam,
    spec.RAdam: radam,
    spec.SparseAdam: sparse_adam,
    spec.LAMB: lamb,
    spec.AdEMAMix: ademamix,
    spec.Adagrad: adagrad,
    spec.RowwiseAdagrad: rowwise_adagrad,
    spec.Adadelta: adadelta,
    spec.RMSprop: rmsprop,
    spec.Rprop: rprop,
    spec.ASGD: asgd,
    spec.Adafactor: adafactor,
    spec.Muon: muon,
    spec.Lion: lion,
}
