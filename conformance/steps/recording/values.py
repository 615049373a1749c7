"""Turns what a training loop hands over into the tensors that are stored."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.errors import InputError
from conformance.tensors.arrays import is_array, to_tensor
from conformance.tensors.dtypes import all_finite
from conformance.tensors.names import plain_names
from conformance.tensors.tensor import Array, LazyTensor, Tensors, from_array
from conformance.tensors.trees import leaves


def real_tensor(name: str, value: Any) -> LazyTensor:
    """A complex number becomes two real ones along a new last axis, as PyTorch's optimizers see it."""
    tensor = to_tensor(name, value)
    if tensor.dtype.kind != "c":
        return tensor
    part = np.finfo(tensor.dtype).dtype

    def read(start: int, stop: int) -> Array:
        return tensor.read(start // 2, -(-stop // 2)).view(part)[start % 2 :][: stop - start]

    return replace(tensor, shape=(*tensor.shape, 2), dtype=part, read=read)


def tensors_of(tree: object) -> Tensors:
    found = [(leaf.name, leaf.value) for leaf in leaves(tree) if is_array(leaf.value) and not leaf.transient]
    if len(dict(found)) < len(found):
        raise InputError("two tensors have the same name once their keys are joined with dots")
    return {name: real_tensor(name, value) for name, value in without_wrappers(found).items()}


def without_wrappers(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(named)
    return {plain: found[name] for name, plain in plain_names(found).items()}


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


def divided(tensor: LazyTensor, scale: float) -> LazyTensor:
    if scale == 1:
        return tensor
    return replace(tensor, read=lambda start, stop: (tensor.read(start, stop) / scale).astype(tensor.dtype))


def copied(tensor: LazyTensor) -> LazyTensor:
    return from_array(tensor.load().copy())


def is_finite(tensor: LazyTensor) -> bool:
    return all(map(all_finite, tensor.chunks()))


def is_zero(tensor: LazyTensor) -> bool:
    return not any(chunk.any() for chunk in tensor.chunks())


def norm(tensor: LazyTensor) -> float:
    wide = (chunk.astype(np.float64) for chunk in tensor.chunks())
    return math.sqrt(sum(float(np.einsum("i,i", chunk, chunk)) for chunk in wide))
