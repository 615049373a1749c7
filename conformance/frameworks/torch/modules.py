"""Reads a module: its tensors with their roles, and the attributes of all its layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from conformance import frameworks
from conformance.frameworks import objects
from conformance.frameworks.trees import Leaf, Role, is_keras
from conformance.tensors.arrays import is_instance
from conformance.tensors.names import dotted, unwrapped

# The weights' shapes tell as much, and a lazy module that is loaded leaves these at 0.
_SIZES = {"in_features", "in_channels", "num_features"}


def children(module: nn.Module) -> Iterator[Leaf]:
    # Wrappers rename tensors in state_dict() but not in named_parameters(), so plain names link the two.
    buffers = {unwrapped(name): value for name, value in module.named_buffers(remove_duplicate=False)}
    roles: dict[str, Role] = dict.fromkeys(buffers, "buffer")
    of_keras = [each for each in module.modules() if is_instance(each, "keras", "Layer")]
    statistics = frameworks.keras.statistics_of(of_keras) if of_keras else set()
    for name, parameter in module.named_parameters(remove_duplicate=False):
        fixed: Role = "buffer" if id(parameter) in statistics else "frozen"
        roles[unwrapped(name)] = "trainable" if parameter.requires_grad else fixed
    for name, value in module.state_dict(keep_vars=True).items():
        buffers.pop(unwrapped(name), None)
        yield Leaf(name, value, "buffer" if name.endswith("_extra_state") else roles.get(unwrapped(name)))
    for name, value in buffers.items():
        yield Leaf(name, value, "buffer", transient=True)


def role_of(tensor: torch.Tensor) -> Role | None:
    """Of a tensor outside a module; None unless it is a parameter, or is used as one."""
    if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
        return "trainable" if tensor.requires_grad else "frozen"
    return None


def layers(module: nn.Module) -> dict[int, object]:
    """By their ids, and with the module itself."""
    return {id(each): each for each in module.modules()}


def attributes(module: nn.Module) -> Iterator[tuple[str, Any, object]]:
    """Those of every layer that are not PyTorch's own, each with its name and its layer."""
    machinery = vars(nn.Module()).keys() - {"training"} | _SIZES
    for prefix, each in module.named_modules():
        if not is_keras(each):
            held = objects.readable(each).items()
            yield from ((dotted(prefix, name), value, each) for name, value in held if name not in machinery)
