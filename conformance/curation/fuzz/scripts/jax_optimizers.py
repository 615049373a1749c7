"""The case's update as one Optax transformation, and where its state keeps the spec's slots."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance import spec
from conformance.curation.fuzz.scripts.jax_model import array, keys, leaf, nested, to_flax, tree_of
from conformance.curation.fuzz.scripts.request import NoScript, Request
from conformance.curation.fuzz.scripts.text import call, listed, mapping, unless
from conformance.spec import Arrays, Case

HELPERS = {
    "slot_name": """
def slot_name(path):
    return jax.tree_util.keystr(path[-3:], simple=True, separator="/")
""",
}
_LEAST_FACTORED = 128  # the length of both axes, in optax.adafactor
_FIELDS = {
    "momentum_buffer": "trace", "exp_avg": "mu", "exp_avg_sq": "nu", "max_exp_avg_sq": "nu_max",
    "exp_inf": "nu", "exp_avg_slow": "m2", "sum": "sum_of_squares", "square_avg": "nu", "grad_avg": "mu",
    "acc_delta": "e_x", "prev": "prev_updates", "step_size": "step_sizes", "variance": "v",
    "prev_grad": "updates", "prev_move": "params", "moves": "diff_params_memory",
    "grad_changes": "diff_updates_memory",
}  # fmt: skip
_OWN_FIELDS = {
    (spec.AdEMAMix, "exp_avg"): "m1",
    (spec.Adadelta, "square_avg"): "e_g",
    (spec.Muon, "momentum_buffer"): "mu",
}
_RINGS = ("moves", "grad_changes")


def _moments(name: str, o: Any, *rate: str, **options: Any) -> str:
    betas = {"b1": unless(0.9, o.beta1), "b2": unless(0.999, o.beta2)}
    return call(f"optax.{name}", *rate, **betas, eps=o.eps, **options)


def _l2(o: Any, *rest: str) -> list[str]:
    return [f"optax.add_decayed_weights({o.weight_decay})"] * bool(o.weight_decay) + list(rest)


def _decoupled(o: Any, lr: str, direction: str) -> list[str]:
    return [_moments(direction, o), *_l2(o, f"optax.scale_by_learning_rate({lr})")]


def _sgd(o: spec.SGD, lr: str) -> list[str]:
    dampen = [f"optax.scale(1 - {o.dampening})"] * bool(o.momentum and o.dampening)
    return _l2(o, *dampen, call("optax.sgd", lr, momentum=o.momentum or None, nesterov=o.nesterov or None))


def _adafactor(o: spec.Adafactor, lr: str) -> list[str]:
    options = {"decay_rate": -o.beta2_decay, "clipping_threshold": o.d, "eps": o.eps1**2}
    return [call("optax.adafactor", lr, **options, weight_decay_rate=o.weight_decay or None)]


_OPTIMIZERS: dict[type, Callable[[Any, str], list[str]]] = {
    spec.SGD: _sgd,
    spec.Adam: lambda o, lr: _l2(o, _moments("amsgrad" if o.amsgrad else "adam", o, lr)),
    spec.AdamW: lambda o, lr: (
        _decoupled(o, lr, "scale_by_amsgrad") if o.amsgrad
        else [_moments("adamw", o, lr, weight_decay=o.weight_decay)]
    ),
    spec.Adamax: lambda o, lr: _l2(o, _moments("adamax", o, lr)),
    spec.NAdam: lambda o, lr: (
        [_moments("nadamw", o, lr, weight_decay=o.weight_decay)] if o.decoupled_weight_decay
        else _l2(o, _moments("nadam", o, lr))
    ),
    spec.RAdam: lambda o, lr: (
        _decoupled(o, lr, "scale_by_radam") if o.decoupled_weight_decay else _l2(o, _moments("radam", o, lr))
    ),
    spec.LAMB: lambda o, lr: [_moments("lamb", o, lr, weight_decay=o.weight_decay)],
    spec.AdEMAMix: lambda o, lr: [
        _moments("contrib.ademamix", o, lr, b3=o.beta3, alpha=o.alpha, weight_decay=o.weight_decay)
    ],
    spec.Adagrad: lambda o, lr: _l2(o, call("optax.adagrad", lr, o.initial_accumulator_value, eps=o.eps)),
    spec.Adadelta: lambda o, lr: [call("optax.adadelta", lr, o.rho, o.eps, weight_decay=o.weight_decay)],
    spec.RMSprop: lambda o, lr: _l2(
        o, call("optax.rmsprop", lr, o.alpha, o.eps, centered=o.centered or None, momentum=o.momentum or None)
    ),
    spec.Rprop: lambda o, lr: [call("optax.rprop", lr, o.eta_minus, o.eta_plus, o.min_step, o.max_step)],
    spec.Adafactor: _adafactor,
    spec.Muon: lambda o, lr: [
        call(
            "optax.contrib.muon", lr, o.ns_coefficients, o.ns_steps, o.momentum, o.eps, o.weight_decay,
            nesterov=o.nesterov, consistent_rms=0.2 if o.match_rms_adamw else None,
        )
    ],
    spec.Lion: lambda o, lr: [call("optax.lion", lr, o.beta1, o.beta2, weight_decay=o.weight_decay)],
    spec.LBFGS: lambda o, lr: [f"optax.lbfgs({lr}, {o.history_size}, linesearch=None)"],
}  # fmt: skip


def _rate(lr: float, schedule: spec.Schedule | None) -> str:
    match schedule:
        case spec.Warmup(steps, start):
            return call("optax.linear_schedule", lr * start, lr, steps)
        case spec.StepDecay(milestones, gamma):
            factors = {step: gamma ** milestones.count(step) for step in milestones}
            return call("optax.piecewise_constant_schedule", lr, factors)
        case spec.Cosine(steps, final_lr):
            return call("optax.cosine_decay_schedule", lr, steps, alpha=final_lr / lr if lr else 0.0)
        case spec.Phases(schedules, milestones):
            return call("optax.join_schedules", listed(_rate(lr, x) for x in schedules), list(milestones))
    return str(lr)


def _stages(o: spec.Optimizer, schedule: spec.Schedule | None) -> list[str]:
    lacking = getattr(o, "lr_decay", 0) or getattr(o, "eps2", 1e-3) != 1e-3
    if type(o) not in _OPTIMIZERS or lacking or (schedule and isinstance(o, spec.Rprop)):
        raise NoScript(f"Optax has no {o!r}" + " with a schedule" * bool(schedule))
    return ["optax.scale(-1.0)"] * o.maximize + _OPTIMIZERS[type(o)](o, _rate(o.lr, schedule))


def _chained(stages: list[str]) -> str:
    return call("optax.chain", *stages) if len(stages) > 1 else stages[0]


def passes(case: Case) -> int:
    """In a step. DynamicScale moves with every backward pass, so under it all micro-batches go into one."""
    return 1 if case.scaler else max(len(case.data.micro_batches), 1)


def is_watched(request: Request) -> bool:
    """Whether the wrong gradient exists only inside the transformation."""
    return request.kind == "handed_grad" or (request.kind == "grad" and passes(request.case) > 1)


def transformation(request: Request, *, spoils: bool) -> list[str]:
    case, watch = request.case, 'optax.snapshot("grads", lambda grads: grads)'
    distinct = list(dict.fromkeys(map(case.optimizer_for, case.trainable())))
    lines, stages = [], ["optax.GradientTransformationExtraArgs(optax.init_empty_state, spoil)"] * spoils
    if case.clip:
        kind = "clip_by_global_norm" if isinstance(case.clip, spec.ClipNorm) else "clip"
        stages += [f"optax.{kind}({case.clip.limit})"]
    stages += [watch] * (request.kind == "handed_grad")
    if len(distinct) == 1:
        stages += _stages(distinct[0], case.schedule)
    else:
        labels = {name: f'"{distinct.index(case.optimizer_for(name))}"' for name in case.trainable()}
        labels |= {name: "optax.MaskedNode()" for name in spec.param_shapes(case.model) if name not in labels}
        groups = {str(index): _chained(_stages(o, case.schedule)) for index, o in enumerate(distinct)}
        lines += [f"groups = {mapping(groups)}", f"labels = {mapping(nested(case, labels))}"]
        stages += ["optax.partition(groups, labels)"]
    lines += [f"tx = {_chained(stages)}"]
    if case.skip_nonfinite:
        lines += [f"tx = optax.apply_if_finite(tx, max_consecutive_errors={case.steps * passes(case)})"]
    lines += [f"tx = optax.chain({watch}, tx)"] * (request.kind == "grad" and is_watched(request))
    lines += [f"tx = optax.MultiSteps(tx, {passes(case)}).gradient_transformation()"] * (passes(case) > 1)
    if case.frozen:
        frozen = {name: str(name not in case.trainable()) for name in spec.param_shapes(case.model)}
        lines += [f"tx = optax.selective_transform(tx, freeze_mask={mapping(nested(case, frozen))})"]
    return lines


def _kinds(case: Case) -> set[type]:
    return {type(case.optimizer_for(name)) for name in case.trainable()}


def _is_plain(case: Case) -> bool:
    """Whether each field of the state is there once, and has an array of the spec's for every parameter."""
    is_one = len(set(map(case.optimizer_for, case.trainable()))) == 1 and not case.frozen
    return is_one and _kinds(case).isdisjoint((spec.Muon, spec.Adafactor, spec.LBFGS))


def _field(case: Case, name: str, slot: str) -> str | None:
    o, shape = case.optimizer_for(name), case.trainable()[name]
    if isinstance(o, spec.Adafactor) and len(shape) > 1 and sorted(shape)[-2] >= _LEAST_FACTORED:
        raise NoScript("scripts do not translate the slots that optax.adafactor factors")
    return _OWN_FIELDS.get((type(o), slot), _FIELDS.get(slot))


def _is_negated(case: Case, name: str, slot: str) -> bool:
    """optax.rmsprop's momentum comes after the rate, and with it after the minus sign."""
    return slot == "momentum_buffer" and isinstance(case.optimizer_for(name), spec.RMSprop)


def loading(request: Request) -> list[str]:
    case, state, done = request.case, request.job.inputs.state, request.case.start.steps_done
    fields: dict[str, Arrays] = {}
    for name, slots in state.slots.items():
        for slot, x in slots.items():
            if field := _field(case, name, slot):
                x = np.roll(x, done - 1, 0) if slot in _RINGS else x
                x = state.params[name] - x if slot == "prev_move" else x
                fields.setdefault(field, {})[name] = -x if _is_negated(case, name, slot) else x
    counts = done and (case.schedule or any("step" in slots for slots in state.slots.values()))
    count: dict[str, Any] = {"count": f"jnp.int32({done})"} if counts else {}
    if _is_plain(case):
        values = count | {field: mapping(tree_of(request, field, x)) for field, x in fields.items()}
        return [f"opt_state = {call('optax.tree.set', 'opt_state', **values)}"] if values else []
    but_muon = ['lambda path, _: path[-1].tuple_name != "MuonState"'] * (spec.Muon in _kinds(case))
    lines = [f"opt_state = {call('optax.tree.set', 'opt_state', *but_muon, **count)}"] if count else []
    named = {
        "/".join((field, *keys(case, name))): array(
            request, f"opt_state/{field}/{name}", to_flax(case, name, x)
        )
        for field, arrays in fields.items()
        for name, x in arrays.items()
    }
    if named:
        lines += [f"slots = {mapping(named)}"]
        lines += [
            "opt_state = jax.tree.map_with_path(lambda path, x: slots.get(slot_name(path), x), opt_state)"
        ]
    if named and spec.LBFGS in _kinds(case):
        lines += [
            'state = optax.tree.get(opt_state, "ScaleByLBFGSState")',
            "curvatures = jax.vmap(optax.tree.vdot)(state.diff_params_memory, state.diff_updates_memory)",
            "curvatures = curvatures.astype(state.weights_memory.dtype)",
            "reciprocals = jnp.where(curvatures != 0, 1 / curvatures, 0)",
            "opt_state = optax.tree.set(opt_state, weights_memory=reciprocals)",
        ]
    return lines


def count_of(test: str) -> str:
    """The first count among the states whose class has a name that passes the test."""
    return (
        f'optax.tree.get_all_with_path(opt_state, "count", lambda path, _: path[-1].tuple_name {test})[0][1]'
    )


def reading(request: Request) -> str:
    """The source of the wrong slot."""
    case, name, slot = request.case, request.owner, request.slot
    step = count_of('not in ("ScaleByScheduleState", "MuonState")')
    if slot == "step":
        is_muon = isinstance(case.optimizer_for(name), spec.Muon)
        return count_of('== "MuonState"') if is_muon else step
    if not (field := _field(case, name, slot)):
        raise NoScript(f"Optax keeps no {slot}")
    source = leaf(case, f'optax.tree.get(opt_state, "{field}")', name)
    if not _is_plain(case):
        key = "/".join((field, *keys(case, name)))
        source = f'next(x for path, x in jax.tree.leaves_with_path(opt_state) if slot_name(path) == "{key}")'
    if slot == "prev_move":
        return f"({leaf(case, 'params', name)} - {source}) * ({step} > 0)"
    if slot in _RINGS:
        return f"np.roll({source}, 1 - int({step}), 0)"
    return "-" * _is_negated(case, name, slot) + source
