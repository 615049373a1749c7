"""Turns what a training loop hands to the recorder into the tensors that are stored."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from conformance.errors import InputError
from conformance.frameworks.trees import array_leaves
from conformance.tensors.arrays import is_array, real_tensor
from conformance.tensors.names import without_wrappers
from conformance.tensors.profiles import stored_profile
from conformance.tensors.tensor import LazyTensor, Tensors, from_array


def tensors_of(tree: object) -> Tensors:
    found = [(leaf.name, leaf.value) for leaf in array_leaves(tree) if not leaf.transient]
    if len(dict(found)) < len(found):
        raise InputError("two tensors have the same name once their keys are joined with dots")
    return {name: real_tensor(name, value) for name, value in without_wrappers(found).items()}


def ties(tensors: Tensors) -> dict[str, str]:
    """JAX may share one immutable array between unrelated variables, so only PyTorch's storage counts."""
    first: dict[Hashable, str] = {}
    return {
        name: first[tensor.storage]
        for name, tensor in tensors.items()
        if isinstance(tensor.storage, tuple) and first.setdefault(tensor.storage, name) != name
    }


def loss_tensor(value: Any) -> LazyTensor:
    if not (is_array(value) or isinstance(value, int | float)):
        raise InputError(f"step: the loss is a {type(value).__name__}, not a number")
    tensor = real_tensor("loss", value if is_array(value) else np.float64(value))
    if tensor.size != 1:
        raise InputError(f"step: the loss has shape {tensor.shape}, and should be one number")
    return from_array(np.array(float(tensor.load().item())))


def profiles(tree: object) -> Tensors:
    """Of every array in a tree."""
    return {leaf.name: stored_profile(real_tensor(leaf.name, leaf.value)) for leaf in array_leaves(tree)}
