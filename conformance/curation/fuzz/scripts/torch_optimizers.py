"""PyTorch's optimizers and schedules, and their starting state."""

import math
from typing import Any

import msgspec
import numpy as np

from conformance import spec
from conformance.curation.fuzz.scripts.outline import Templates, filled
from conformance.curation.fuzz.scripts.request import NoScript, Request
from conformance.curation.fuzz.scripts.text import call, listed, mapping, quoted
from conformance.curation.fuzz.scripts.torch_model import Model, tensor
from conformance.spec import Array, Case

_FUSED = (spec.SGD, spec.Adam, spec.Adagrad)
_ONE_IMPLEMENTATION = (spec.SparseAdam, spec.LBFGS, spec.Muon)
_NOT_IN_TORCH = (spec.LAMB, spec.Lion, spec.AdEMAMix, spec.RowwiseAdagrad)
_OTHER_DEFAULTS = (spec.Adafactor, spec.Muon, spec.LBFGS)  # than the spec's
_FOREACH = {"for_loop": False, "remedied": False, "foreach": True}
_TUPLES = {
    "betas": ("beta1", "beta2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("min_step", "max_step"),
    "eps": ("eps1", "eps2"),
}

# `$x` is the optimizer.
SCHEDULES: Templates = {
    spec.Warmup: lambda c, _: (
        f"lr_scheduler.LinearLR($x, {c.start}, total_iters={c.steps})"
        if c.start
        else f"lr_scheduler.LambdaLR($x, lambda done: min(done / {c.steps}, 1))"
    ),
    spec.StepDecay: lambda c, _: call("lr_scheduler.MultiStepLR", "$x", list(c.milestones), c.gamma),
    spec.Cosine: "lr_scheduler.CosineAnnealingLR($x, {c.steps}, {c.final_lr})",
    spec.Phases: lambda c, _: call(
        "lr_scheduler.SequentialLR",
        "$x",
        listed(filled(SCHEDULES, x) for x in c.schedules),
        list(c.milestones),
    ),
}

Groups = dict[spec.Optimizer, list[str]]


def optimizers(case: Case) -> dict[str, Groups]:
    """By their variables. One of torch's holds groups of its own kind only."""
    kinds: dict[str, Groups] = {}
    for name in case.trainable():
        settings = case.optimizer_for(name)
        kinds.setdefault(type(settings).__name__.lower(), {}).setdefault(settings, []).append(name)
    return {"optimizer" if len(kinds) == 1 else f"{kind}_optimizer": x for kind, x in kinds.items()}


def constructor(request: Request, model: Model, groups: Groups) -> str:
    case, first = request.case, next(iter(groups))
    if isinstance(first, _NOT_IN_TORCH):
        raise NoScript(f"torch.optim has no {type(first).__name__}")
    defaults = case.optimizer if type(case.optimizer) is type(first) else first
    given = _arguments(defaults)
    members = listed(
        mapping({"params": model.parameters(names)} | _changed(_arguments(settings), given))
        for settings, names in groups.items()
    )
    usual = {} if isinstance(first, _OTHER_DEFAULTS) else _arguments(type(first)(lr=0.0))
    return call(
        f"torch.optim.{type(first).__name__}",
        model.parameters(groups[first]) if list(groups) == [defaults] else members,
        **{"lr": given["lr"]} | _changed(given, usual),
        foreach=None if isinstance(first, _ONE_IMPLEMENTATION) else _FOREACH.get(request.job.mode),
        fused=(request.job.mode == "fused" and isinstance(first, _FUSED)) or None,
    )


def _changed(arguments: dict[str, str], usual: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in arguments.items() if usual.get(name) != value}


def _arguments(settings: spec.Optimizer) -> dict[str, str]:
    arguments = msgspec.structs.asdict(settings)
    for name, fields in _TUPLES.items():
        if fields[0] in arguments:
            arguments[name] = tuple(map(arguments.pop, fields))
    if isinstance(settings, spec.Muon | spec.LBFGS):
        if arguments.pop("maximize") or not arguments.pop("bf16_inside", True):
            raise NoScript(f"torch.optim has no {settings!r}")
        arguments |= {"max_iter": 1} if isinstance(settings, spec.LBFGS) else {}
    if isinstance(settings, spec.Muon):
        arguments["adjust_lr_fn"] = "match_rms_adamw" if arguments.pop("match_rms_adamw") else None
    return {name: quoted(value) for name, value in arguments.items()}


def loading(request: Request, model: Model, optimizer: str, groups: Groups) -> list[str]:
    case, slots = request.case, request.job.inputs.state.slots
    names = [name for members in groups.values() for name in members]
    if not any(name in slots for name in names):
        return []

    def slot(name: str, key: str, x: Array) -> str:
        settings = case.optimizer_for(name)
        if not x.ndim and x.dtype.kind == "i":
            return str(int(x)) if isinstance(settings, spec.SparseAdam) else f"torch.tensor({float(x)})"
        source = tensor(request, f"{name}/{key}", x)
        if isinstance(settings, spec.SGD) and settings.nesterov and name in spec.sparse_params(case.model):
            return f"{source}.to_sparse(1)"
        laid_out = case.layout != "contiguous" and x.shape == case.trainable()[name]
        return f"torch.empty_like({model.tensor(name)}).copy_({source})" if laid_out else source

    def state(name: str) -> dict[str, str]:
        counts = not isinstance(case.optimizer_for(name), spec.SGD | spec.Muon)
        step = {"step": np.asarray(case.start.steps_done)} if counts else {}
        return {key: slot(name, key, x) for key, x in (step | slots[name]).items()}

    if isinstance(case.optimizer, spec.LBFGS):
        lines = _history(request, names)
    else:
        lines = [f"state = {mapping({i: state(name) for i, name in enumerate(names) if name in slots})}"]
    return [*lines, f'{optimizer}.load_state_dict({optimizer}.state_dict() | {{"state": state}})']


def _history(request: Request, names: list[str]) -> list[str]:
    """L-BFGS keeps flat vectors over all parameters."""
    slots, shapes = request.job.inputs.state.slots, request.case.trainable()

    def flat(slot: str) -> Array:
        return np.concatenate([slots[name][slot].reshape(-1, math.prod(shapes[name])) for name in names], 1)

    kept = np.count_nonzero(flat("moves").astype(float).any(1))
    state: dict[str, Any] = {
        "n_iter": int(slots[names[0]]["step"]),
        "prev_flat_grad": tensor(request, "prev_grad", flat("prev_grad")[0]),
        "d": tensor(request, "prev_move", flat("prev_move")[0]),
        "t": 1.0,
        "old_stps": "s",
        "old_dirs": "y",
        "ro": "[1 / a.dot(b) for a, b in zip(y, s)]",
        "H_diag": "y[-1].dot(s[-1]) / y[-1].dot(y[-1])" if kept else 1,
    }
    # As rows of one tensor, like the adapter's: the last bit of a dot product depends on its alignment.
    pairs = (
        f"{variable} = list({tensor(request, slot, flat(slot))}[{len(flat(slot)) - kept}:])"
        for variable, slot in (("s", "moves"), ("y", "grad_changes"))
    )
    return [*pairs, f"state = {mapping({0: state})}"]


def reading(request: Request, model: Model) -> str:
    """The source of the wrong slot, as a tensor."""
    case, name, key = request.case, request.owner, request.slot
    held = optimizers(case).items()
    (optimizer,) = (x for x, groups in held if any(name in names for names in groups.values()))
    slot = case.slots()[name][key]
    if isinstance(case.optimizer, spec.LBFGS):
        source = _from_history(case, name, key, f"optimizer.state[{model.tensor(next(iter(case.slots())))}]")
        source += f".reshape({slot.shape})"
    else:
        source = f'{optimizer}.state[{model.tensor(name)}]["{key}"]'
        source = f"torch.as_tensor({source})" if key == "step" else source
    may_idle = case.injections or case.scaler or case.skip_nonfinite or not request.batches
    if case.start.steps_done or not (may_idle or "unused" in spec.features(case)):
        return source
    owner = next(iter(case.slots())) if isinstance(case.optimizer, spec.LBFGS) else name
    fresh = f"torch.full({slot.shape}, {float(slot.fresh)}, dtype=torch.float64)"
    return f"({source} if {optimizer}.state[{model.tensor(owner)}] else {fresh})"


def _from_history(case: Case, name: str, key: str, state: str) -> str:
    assert isinstance(case.optimizer, spec.LBFGS)
    if key == "step":
        return f'torch.tensor({state}["n_iter"])'
    size = case.optimizer.history_size
    rows = f'torch.stack([torch.zeros_like($s["d"])] * {size} + $s["{{}}"])[-{size}:]'
    whole = {
        "prev_grad": '$s["prev_flat_grad"]',
        "prev_move": '($s["d"] * $s["t"])',
        "moves": rows.format("old_stps"),
        "grad_changes": rows.format("old_dirs"),
    }[key]
    sizes = {each: math.prod(shape) for each, shape in case.trainable().items()}
    start = sum(list(sizes.values())[: list(sizes).index(name)])
    return f"{whole.replace('$s', state)}[..., {start}:{start + sizes[name]}]"
