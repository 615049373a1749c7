"""The case's optimizers, their slots and their schedule, from torch.optim."""

import inspect
from typing import Any, cast

import torch
from torch import nn
from torch.optim import lr_scheduler

from conformance import spec
from conformance.adapter import Unsupported

from ..optimizers import torch_style_arguments
from ..unsupported import framework_class
from . import lbfgs
from .device import placed_like, to_numpy, to_torch
from .execution import Execution
from .no_work import with_gradients, with_sparse_gradients

Params = dict[str, nn.Parameter]


def _class_of(settings: spec.Optimizer) -> Any:
    return framework_class(torch.optim, type(settings).__name__)


def _takes(settings: spec.Optimizer, switch: str) -> bool:
    return switch in inspect.signature(_class_of(settings)).parameters


def has_switch(case: spec.Case, switch: str) -> bool:
    """Whether any of the case's optimizers has it."""
    return any(_takes(each, switch) for each in dict.fromkeys(map(case.optimizer_for, case.trainable())))


def by_kind(case: spec.Case, params: Params) -> list[Params]:
    """The parameters of each optimizer, since one of torch's holds groups of its own kind only."""
    members: dict[type, Params] = {}
    for name, param in params.items():
        members.setdefault(type(case.optimizer_for(name)), {})[name] = param
    return list(members.values())


def build_optimizer(case: spec.Case, params: Params, execution: Execution) -> torch.optim.Optimizer:
    """For parameters whose groups are of one kind."""
    members = grouped(case, params)
    first = next(iter(members))
    defaults = case.optimizer if type(case.optimizer) is type(first) else first
    kind = _class_of(defaults)
    if isinstance(defaults, spec.LBFGS):
        return lbfgs.build(case, list(params.values()), execution)
    # Up front, since under ZeRO only the rank that owns the parameter would raise.
    for settings in map(case.optimizer_for, with_sparse_gradients(case)):
        takes_sparse = isinstance(settings, spec.SGD | spec.Adagrad | spec.SparseAdam)
        if not takes_sparse or getattr(settings, "weight_decay", False):
            raise Unsupported("only SGD, Adagrad and SparseAdam take sparse gradients, and without decay")
    groups = [{"params": tensors, **_arguments(settings)} for settings, tensors in members.items()]
    switches = {switch: on for switch, on in execution.switches.items() if _takes(defaults, switch)}
    if case.scaler and "fused" not in switches and with_gradients(case).isdisjoint(params):
        raise Unsupported("GradScaler refuses to step an optimizer that has no gradients")
    optimizer: torch.optim.Optimizer = execution.wrap_optimizer(kind)(
        groups, **_arguments(defaults), **switches
    )
    return optimizer


def grouped(case: spec.Case, params: Params) -> dict[spec.Optimizer, list[nn.Parameter]]:
    members: dict[spec.Optimizer, list[nn.Parameter]] = {}
    for name, param in params.items():
        members.setdefault(case.optimizer_for(name), []).append(param)
    return members


def _arguments(settings: spec.Optimizer) -> dict[str, Any]:
    arguments = torch_style_arguments(settings)
    if isinstance(settings, spec.Muon):
        if arguments.pop("maximize"):
            raise Unsupported("torch.optim.Muon has no maximize")
        if not arguments.pop("bf16_inside"):
            raise Unsupported("torch.optim.Muon always orthogonalises in bf16")
        if arguments.pop("match_rms_adamw"):
            arguments["adjust_lr_fn"] = "match_rms_adamw"
    return arguments


def state_of(part: Any) -> dict[str, Any]:
    """Its state dict. Every rank must make the same call, since ZeRO gives it to one rank at a time."""
    if not hasattr(part, "consolidate_state_dict"):
        return cast(dict[str, Any], part.state_dict())
    for rank in range(part.world_size):
        part.consolidate_state_dict(to=rank)
        if rank == part.rank:
            whole: dict[str, Any] = part.state_dict()
    # ZeRO starts its copies to the CPU, and does not wait for them.
    torch.get_device_module(part.param_groups[0]["params"][0].device).synchronize()
    return whole


def load_slots(
    case: spec.Case, optimizer: torch.optim.Optimizer, params: Params, slots: dict[str, spec.Arrays]
) -> None:
    if isinstance(case.optimizer, spec.LBFGS):
        lbfgs.load_history(optimizer, params, slots)
        return

    def held(name: str) -> dict[str, Any]:
        own: dict[str, Any] = {slot: _as_slot(params[name], array) for slot, array in slots[name].items()}
        settings = case.optimizer_for(name)
        # torch counts steps even in optimizers whose formula has no use for them.
        if not isinstance(settings, spec.SGD | spec.Muon):
            own.setdefault("step", torch.tensor(float(case.start.steps_done)))
        if isinstance(settings, spec.SparseAdam):  # with a tensor, its corrections would be in float32
            own["step"] = int(own["step"])
        if getattr(settings, "nesterov", False) and name in with_sparse_gradients(case):
            # As SGD would have made it. It adds this to the gradient, which a dense one cannot be added to.
            own["momentum_buffer"] = own["momentum_buffer"].to_sparse(1)
        return own

    state = {
        index: held(name)
        for name, index in _indices(optimizer, params).items()
        if name in slots  # a group without momentum has none
    }
    optimizer.load_state_dict(state_of(optimizer) | {"state": state})


def read_slots(case: spec.Case, optimizer: torch.optim.Optimizer, params: Params) -> dict[str, spec.Arrays]:
    if isinstance(case.optimizer, spec.LBFGS):
        return lbfgs.read_history(optimizer, params)
    state, wanted = state_of(optimizer)["state"], case.slots()
    return {
        name: {
            slot: to_numpy(torch.as_tensor(value))
            for slot, value in state.get(index, {}).items()
            if slot in wanted[name] and value is not None
        }
        for name, index in _indices(optimizer, params).items()
    }


def _indices(optimizer: torch.optim.Optimizer, params: Params) -> dict[str, int]:
    """The number that a state dict knows each parameter by."""
    names = {id(param): name for name, param in params.items()}
    order = (param for group in optimizer.param_groups for param in group["params"])
    return {names[id(param)]: index for index, param in enumerate(order)}


def _as_slot(param: torch.Tensor, array: spec.Array) -> torch.Tensor:
    """With its parameter's memory layout and shards, as if the optimizer had made it."""
    if not array.ndim:
        return to_torch(array, torch.device("cpu")) if array.dtype.kind != "i" else torch.tensor(float(array))
    slot = torch.empty_like(param) if array.shape == param.shape else param.new_empty(array.shape)
    return slot.copy_(placed_like(slot, array))


def build_scheduler(schedule: spec.Schedule, optimizer: torch.optim.Optimizer) -> lr_scheduler.LRScheduler:
    match schedule:
        case spec.Warmup(steps, start=0):  # which LinearLR refuses
            return lr_scheduler.LambdaLR(optimizer, lambda done: min(done / steps, 1))
        case spec.Warmup():
            return lr_scheduler.LinearLR(optimizer, schedule.start, total_iters=schedule.steps)
        case spec.StepDecay():
            return lr_scheduler.MultiStepLR(optimizer, schedule.milestones, schedule.gamma)
        case spec.Cosine():
            return lr_scheduler.CosineAnnealingLR(optimizer, schedule.steps, schedule.final_lr)
        case spec.Phases():
            schedulers = [build_scheduler(phase, optimizer) for phase in schedule.schedules]
            return lr_scheduler.SequentialLR(optimizer, schedulers, list(schedule.milestones))
