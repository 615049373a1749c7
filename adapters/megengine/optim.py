"""The case's optimizer and its slots, from megengine.optimizer."""

from typing import Any

import megengine.optimizer
import msgspec
import numpy as np
from megengine.optimizer import Optimizer

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Arrays, Case

from ..lacking import accepted, provided
from .device import like
from .model import Tensors

_SLOT_NAMES = {"sum": "square_avg"}  # where MegEngine's differ


def build_optimizer(case: Case, params: Tensors) -> Optimizer:
    kind = provided(megengine.optimizer, type(case.optimizer).__name__)
    members: dict[spec.Optimizer, list[Any]] = {}
    for param, tensor in params.items():
        members.setdefault(case.optimizer_for(param), []).append(tensor)
    groups = [{"params": tensors, **_arguments(kind, settings)} for settings, tensors in members.items()]
    if len({group.get("nesterov") for group in groups}) > 1:
        raise Unsupported("megengine.optimizer.SGD has one `nesterov` for all groups")
    return kind(groups, **_arguments(kind, next(iter(members))))


def _arguments(kind: type, settings: spec.Optimizer) -> dict[str, Any]:
    arguments = msgspec.structs.asdict(settings)
    if "beta1" in arguments:
        arguments["betas"] = arguments.pop("beta1"), arguments.pop("beta2")
    if isinstance(settings, spec.LAMB):
        arguments["always_adapt"] = True  # or it uses the trust ratio only under weight decay
    return accepted(kind, f"megengine.optimizer.{kind.__name__}", arguments)


def read_slots(case: Case, optimizer: Optimizer, params: Tensors) -> dict[str, Arrays]:
    held = _by_name(optimizer, optimizer.state_dict(), params)
    return {
        param: {
            name: np.array(held[param][_SLOT_NAMES.get(name, name)]).reshape(slot.shape)
            for name, slot in wanted.items()
        }
        for param, wanted in case.slots().items()
    }


def write_slots(optimizer: Optimizer, params: Tensors, slots: dict[str, Arrays]) -> None:
    saved = optimizer.state_dict(keep_var=True)
    held = _by_name(optimizer, saved, params)
    for param, arrays in slots.items():
        for name, array in arrays.items():
            tensor = held[param][_SLOT_NAMES.get(name, name)]
            tensor[...] = like(tensor, array)


def _by_name(optimizer: Optimizer, saved: dict[str, Any], params: Tensors) -> dict[str, Any]:
    """A state dict numbers the parameters, in the order of the groups."""
    names = {id(tensor): name for name, tensor in params.items()}
    order = [names[id(tensor)] for group in optimizer.param_groups for tensor in group["params"]]
    return {order[number]: slots for number, slots in saved["state"].items()}
