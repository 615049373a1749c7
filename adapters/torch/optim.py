"""The case's optimizer and schedule, from torch.optim."""

import inspect
from typing import Any

import msgspec
import torch
from torch import nn
from torch.optim import lr_scheduler

from conformance import spec
from conformance.adapter import Unsupported

# torch's arguments that gather several of the spec's.
_TUPLES = {
    "betas": ("beta1", "beta2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("min_step", "max_step"),
    "eps": ("eps1", "eps2"),
}
_IMPLEMENTATIONS = {"foreach": {"foreach": True}, "fused": {"fused": True}}


def build_optimizer(case: spec.Case, params: dict[str, nn.Parameter], mode: str) -> torch.optim.Optimizer:
    name = type(case.optimizer).__name__
    kind = getattr(torch.optim, name, None)
    if kind is None:
        raise Unsupported(f"torch.optim has no {name}")
    accepted = inspect.signature(kind).parameters
    # On a GPU torch would choose foreach by itself, so the for-loop has to be asked for.
    switch = _IMPLEMENTATIONS.get(mode, {"foreach": False} if "foreach" in accepted else {})
    if not switch.keys() <= accepted.keys():
        raise Unsupported(f"torch.optim.{name} has no {mode} implementation")
    if mode == "fused" and "embedding.sparse" in spec.features(case):
        raise Unsupported("torch's fused optimizers refuse sparse gradients")
    members: dict[spec.Optimizer, list[nn.Parameter]] = {}
    for param, tensor in params.items():
        members.setdefault(case.optimizer_for(param), []).append(tensor)
    groups = [{"params": tensors, **_arguments(settings)} for settings, tensors in members.items()]
    optimizer: torch.optim.Optimizer = kind(groups, **_arguments(case.optimizer), **switch)
    return optimizer


def _arguments(settings: spec.Optimizer) -> dict[str, Any]:
    arguments = msgspec.structs.asdict(settings)
    for name, fields in _TUPLES.items():
        if fields[0] in arguments:
            arguments[name] = tuple(map(arguments.pop, fields))
    if isinstance(settings, spec.Muon):
        if arguments.pop("maximize"):
            raise Unsupported("torch.optim.Muon has no maximize")
        if not arguments.pop("bf16_inside"):
            raise Unsupported("torch.optim.Muon always orthogonalises in bf16")
        arguments["adjust_lr_fn"] = "match_rms_adamw" if arguments.pop("match_rms_adamw") else "original"
    return arguments


def build_scheduler(schedule: spec.Schedule, optimizer: torch.optim.Optimizer) -> lr_scheduler.LRScheduler:
    match schedule:
        case spec.Warmup():
            return lr_scheduler.LinearLR(optimizer, schedule.start, total_iters=schedule.steps)
        case spec.StepDecay():
            return lr_scheduler.MultiStepLR(optimizer, schedule.milestones, schedule.gamma)
        case spec.Cosine():
            return lr_scheduler.CosineAnnealingLR(optimizer, schedule.steps, schedule.final_lr)
