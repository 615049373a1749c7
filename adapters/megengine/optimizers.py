"""The case's optimizer and its slots, from megengine.optimizer."""

from typing import Any

import megengine.optimizer
from megengine.optimizer import Optimizer

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Arrays, Case

from ..optimizers import torch_style_arguments
from ..unsupported import accepted_arguments, framework_class
from .packing import Packing, Tensors


def build_optimizer(case: Case, params: Tensors, packing: Packing) -> Optimizer:
    kind = framework_class(megengine.optimizer, type(case.optimizer).__name__)
    members: dict[spec.Optimizer, list[Any]] = {}
    trainable = case.trainable()
    for holder, tensor in params.items():
        parts = [name for name, at in packing.regions.items() if at.holder == holder]
        if len({name in trainable and case.optimizer_for(name) for name in parts}) > 1:
            raise Unsupported(f"in MegEngine {holder} has a single parameter, so all of it trains alike")
        members.setdefault(case.optimizer_for(parts[0]), []).append(tensor)
    groups = [{"params": tensors, **_arguments(kind, settings)} for settings, tensors in members.items()]
    if len({group.get("nesterov") for group in groups}) > 1:
        raise Unsupported("megengine.optimizer.SGD has one `nesterov` for all groups")
    return kind(groups, **_arguments(kind, next(iter(members))))


def _arguments(kind: type, settings: spec.Optimizer) -> dict[str, Any]:
    return accepted_arguments(kind, f"megengine.optimizer.{kind.__name__}", torch_style_arguments(settings))


def read_slots(case: Case, optimizer: Optimizer, params: Tensors, packing: Packing) -> dict[str, Arrays]:
    held = {slot: packing.unpack(tensors) for slot, tensors in live_slots(optimizer, params).items()}
    return {param: {slot: held[slot][param] for slot in wanted} for param, wanted in case.slots().items()}


def write_slots(optimizer: Optimizer, params: Tensors, packing: Packing, slots: dict[str, Arrays]) -> None:
    for slot, tensors in live_slots(optimizer, params).items():
        packing.write({param: arrays[slot] for param, arrays in slots.items() if slot in arrays}, tensors)


def live_slots(optimizer: Optimizer, params: Tensors) -> dict[str, Tensors]:
    """By slot, then by parameter. A state dict numbers the parameters, in the order of the groups."""
    names = {id(tensor): name for name, tensor in params.items()}
    order = [names[id(tensor)] for group in optimizer.param_groups for tensor in group["params"]]
    renamed = {"square_avg": "sum"} if isinstance(optimizer, megengine.optimizer.Adagrad) else {}
    slots: dict[str, Tensors] = {}
    for number, held in optimizer.state_dict(keep_var=True)["state"].items():
        for slot, tensor in held.items():
            slots.setdefault(renamed.get(slot, slot), {})[order[number]] = tensor
    return slots
