"""Finds the tensors of a module or a tree that can be given other values, and writes them."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from conformance import frameworks
from conformance.frameworks.trees import leaves
from conformance.tensors.arrays import is_instance, real_tensor
from conformance.tensors.casts import cast
from conformance.tensors.tensor import LazyTensor


class WritableTensor(NamedTuple):
    value: Any
    assign: Callable[[Any], object] | None = None  # puts another in the place of an immutable one

    def put(self, stored: LazyTensor) -> None:
        value = self.value
        array = cast(stored, real_tensor("", value).dtype).load()
        if is_instance(value, "torch", "Tensor"):
            frameworks.torch.memory.overwrite(value, array)
            return
        array = np.asarray(array.reshape(-1).view(value.dtype).reshape(value.shape))  # complex ones are pairs
        if self.assign:
            self.assign(frameworks.jax.arrays.placed_as(value, array))
        else:
            value[...] = array


def writable_tensors(tree: Any, prefix: str = "") -> Iterator[tuple[str, WritableTensor]]:
    if is_instance(tree, "flax.nnx", "Module"):
        for name, variable in frameworks.nnx.array_variables(tree):
            yield name, WritableTensor(variable.get_value(), variable.set_value)
    elif isinstance(tree, MutableMapping | list):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            if is_instance(child, "jax", "Array"):
                yield f"{prefix}{key}", WritableTensor(child, partial(tree.__setitem__, key))
            else:
                yield from writable_tensors(child, f"{prefix}{key}.")
    else:
        for leaf in leaves(tree):
            if not leaf.transient and _is_writable(leaf.value):
                yield f"{prefix}{leaf.name}".rstrip("."), WritableTensor(leaf.value)


def _is_writable(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable
    is_tensor = is_instance(value, "torch", "Tensor") or is_instance(value, "megengine", "Tensor")
    return is_tensor and not hasattr(value, "full_tensor")
