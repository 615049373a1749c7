"""Optimizer × configuration. Between them, the configurations make every argument matter."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from conformance import spec
from conformance.cases.nets import MATRICES, MLP, SPARSE, Net
from conformance.spec import Case, Data, Optimizer, Start
from conformance.spec.base import kind

Changes = dict[str, dict[str, Any]]

FRESH = Start(steps_done=0)

_MAXIMIZE: Changes = {"maximize": {"maximize": True}}
_DECAY: Changes = {
    "decay": {"weight_decay": 0.2},
    "decay-maximize": {"weight_decay": 0.2, "maximize": True},
    **_MAXIMIZE,
}
_EPS: Changes = {"eps": {"eps": 1e-2}}
_BETAS: Changes = {"betas": {"beta1": 0.7, "beta2": 0.9}, "no-first-moment": {"beta1": 0.0}}
_DECOUPLED: Changes = {"decoupled": {"weight_decay": 0.2, "decoupled_weight_decay": True}}
_AMSGRAD: Changes = {
    "amsgrad": {"amsgrad": True, "beta2": 0.8},
    "amsgrad-decay-maximize": {"amsgrad": True, "beta2": 0.8, "weight_decay": 0.2, "maximize": True},
}

# Each optimizer as it is commonly set, and named changes to that.
CONFIGURATIONS: dict[Optimizer, Changes] = {
    spec.SGD(lr=0.1): {
        **_DECAY,
        "momentum": {"momentum": 0.9},
        "momentum-decay": {"momentum": 0.8, "weight_decay": 0.2},
        "momentum-maximize": {"momentum": 0.9, "maximize": True},
        "dampening": {"momentum": 0.9, "dampening": 0.4},
        "nesterov": {"momentum": 0.9, "nesterov": True},
        "nesterov-decay": {"momentum": 0.8, "nesterov": True, "weight_decay": 0.2},
    },
    spec.Adam(lr=0.01): _DECAY | _EPS | _BETAS | _AMSGRAD,
    spec.AdamW(lr=0.01): _DECAY | _EPS | _BETAS | _AMSGRAD | {"no-decay": {"weight_decay": 0.0}},
    spec.Adamax(lr=0.01): _DECAY | _EPS | _BETAS,
    spec.NAdam(lr=0.01): _DECAY | _EPS | _BETAS | _DECOUPLED | {"momentum-decay": {"momentum_decay": 2.0}},
    spec.RAdam(lr=0.01): {
        **_DECAY | _EPS | _BETAS | _DECOUPLED,
        "betas-eps": {"beta2": 0.9, "eps": 1e-2},
    },
    spec.SparseAdam(lr=0.01): _MAXIMIZE | _EPS | _BETAS,
    spec.LAMB(lr=0.01): _DECAY | _EPS | _BETAS,
    spec.Adagrad(lr=0.1): {
        **_DECAY | _EPS,
        "lr-decay": {"lr_decay": 0.3},
        "initial-sum": {"initial_accumulator_value": 0.1},
    },
    spec.Adadelta(lr=1.0): _DECAY | _EPS | {"rho": {"rho": 0.6}, "rate": {"lr": 0.3}},
    spec.RMSprop(lr=0.01): {
        **_DECAY | _EPS,
        "alpha": {"alpha": 0.7},
        "momentum": {"momentum": 0.8},
        "centered": {"centered": True, "alpha": 0.9},
        "centered-momentum-decay": {"centered": True, "momentum": 0.8, "weight_decay": 0.2},
    },
    spec.Rprop(lr=0.01): {
        **_MAXIMIZE,
        "etas": {"eta_minus": 0.3, "eta_plus": 1.7},
        "limits": {"min_step": 0.006, "max_step": 0.013},
    },
    spec.ASGD(lr=0.1): {
        **_DECAY,
        "lambd": {"lambd": 0.5},
        "alpha": {"lambd": 0.5, "alpha": 0.3},
        "averaging": {"t0": 1.0},
    },
    spec.Adafactor(lr=0.01): {
        **_DECAY,
        "beta2-decay": {"beta2_decay": -0.4},
        "eps1": {"eps1": 0.05},
        "eps2": {"eps2": 0.3},
        "clip": {"d": 1.3},
        "rate-above-schedule": {"lr": 0.6},
    },
    spec.Muon(lr=0.05): {
        "decay": {"weight_decay": 0.9},
        "one-iteration": {"ns_steps": 1},
        "plain-momentum": {"ns_steps": 1, "nesterov": False, "momentum": 0.6},
        "coefficients": {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0)},
        "eps": {"ns_steps": 1, "eps": 2.0},
        "adamw-scale": {"ns_steps": 1, "match_rms_adamw": True},
        "full-precision": {"bf16_inside": False},
        "full-precision-maximize": {"bf16_inside": False, "maximize": True},
    },
    spec.Lion(lr=0.01): _DECAY | _BETAS,
    spec.AdEMAMix(lr=0.01): _DECAY | _EPS | _BETAS | {"beta3": {"beta3": 0.8}, "alpha": {"alpha": 1.5}},
}

_NETS: dict[type, Net] = {spec.Muon: MATRICES, spec.SparseAdam: SPARSE}

# Configurations that also start fresh, since their first step has a rule or a value of its own.
_FRESH_TOO = {"momentum", "dampening", "nesterov", "amsgrad", "initial-sum", "centered", "betas", "averaging"}

# The size of gradient at which the common eps counts, where that is not `eps` itself.
_NEAR_EPS: dict[type, float] = {spec.Adadelta: 1e-3, spec.Adafactor: 1e-7}


def net_for(optimizer: Optimizer) -> Net:
    return _NETS.get(type(optimizer), MLP)


def cases() -> Iterator[Case]:
    for common, changes in CONFIGURATIONS.items():
        net, family = net_for(common), kind(common)
        yield net.case(f"{family}/{'table' if net is SPARSE else 'mlp'}", optimizer=common)
        yield net.case(f"{family}/fresh", optimizer=common, start=FRESH)
        for label, fields in changes.items():
            optimizer = replace(common, **fields)
            yield net.case(f"{family}/{label}", optimizer=optimizer)
            if label in _FRESH_TOO:
                yield net.case(f"{family}/{label}-fresh", optimizer=optimizer, start=FRESH)
        if net is MLP and (size := _NEAR_EPS.get(type(common), getattr(common, "eps", 0))):
            # The first layer's weight gradient is proportional to the input.
            data, start = Data(net.data.shape, scale=20 * size), Start(gradient_scale=size)
            yield net.case(f"{family}/tiny-gradients", optimizer=common, data=data, start=start)
    yield MLP.case("adamw/late", optimizer=spec.AdamW(lr=0.01), start=Start(steps_done=20_000))
    yield MLP.case("radam/late", optimizer=spec.RAdam(lr=0.01), start=Start(steps_done=300))
    yield MLP.case("rprop/below-limit", optimizer=spec.Rprop(lr=0.01, min_step=0.02), start=FRESH, steps=2)
    yield from _lbfgs()


def _lbfgs() -> Iterator[Case]:
    short = spec.LBFGS(lr=0.5, history_size=3)
    steep = Start(steps_done=0, weight_scale=3.0)  # so that any norm of the first gradient is above 1
    yield MLP.case("lbfgs/fresh", optimizer=replace(short, history_size=2), start=steep, steps=4)
    # Two pairs are there, so the first step fills the history, and the later ones go round it.
    yield MLP.case("lbfgs/resumed", optimizer=short, resume=spec.Resume(2))
    loop = {"frozen": ("fc1.bias",), "clip": spec.ClipNorm(0.5), "schedule": spec.StepDecay((8,), 0.3)}
    yield MLP.case("lbfgs/full-history", optimizer=short, start=Start(steps_done=7), **loop)
    yield MLP.case("lbfgs/maximize", optimizer=replace(short, maximize=True), steps=2)
    # The last gradient was small, so the new pair's curvature can have either sign. At seed 0 it is negative.
    yield MLP.case("lbfgs/concave", optimizer=short, start=Start(gradient_scale=1e-3), steps=2)
    # Only the first weight trains, and its gradient is so small that some steps count as no progress.
    tiny = {"data": Data((11, 7), scale=1e-4), "frozen": ("fc1.bias", "fc2.*"), "start": FRESH}
    yield MLP.case("lbfgs/stalled", optimizer=short, steps=4, **tiny)
