"""Walks modules, optimizers and nested containers down to their named leaves."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Literal, NamedTuple

from conformance import frameworks
from conformance.errors import InputError
from conformance.tensors.arrays import is_array, is_instance, loaded
from conformance.tensors.formats.unread import PickledModule
from conformance.tensors.names import dotted
from conformance.tensors.tensor import MAX_NESTING, MAX_TENSORS

MAX_NODES = 10 * MAX_TENSORS  # a pickle can nest one list in itself, or a billion times in another

Role = Literal["trainable", "frozen", "buffer"]


class Leaf(NamedTuple):
    name: str
    value: Any
    role: Role | None = None
    transient: bool = False  # state that is not a weight: a random stream, a non-persistent buffer
    owner: Any = None  # the outermost module, optimizer or the like that holds it


def leaves(tree: object) -> Iterator[Leaf]:
    visits = count(1)

    def walk(node: Leaf, depth: int) -> Iterator[Leaf]:
        require_within_limits(depth, next(visits))
        below = children(node.value)
        if below is None:
            yield node
            return
        owner = node.value if node.owner is None and is_stateful(node.value) else node.owner
        for child in below:
            name = dotted(node.name, child.name)
            role, transient = child.role or node.role, child.transient or node.transient
            yield from walk(Leaf(name, child.value, role, transient, owner), depth + 1)

    return walk(Leaf("", tree), 0)


def array_leaves(tree: object) -> Iterator[Leaf]:
    return (leaf for leaf in leaves(tree) if is_array(leaf.value))


def require_within_limits(depth: int, visits: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"nested more than {MAX_NESTING} deep, or in a circle")
    if visits > MAX_NODES:
        raise InputError(f"more than {MAX_NODES:,} entries")


def is_stateful(node: object) -> bool:
    return callable(getattr(type(node), "state_dict", None)) or is_instance(
        node, "flax.nnx", "Module", "Optimizer"
    )


def is_module(node: object) -> bool:
    return any(
        is_instance(node, package, "Module") for package in ("torch.nn", "megengine.module", "flax.nnx")
    )


def is_keras(node: object) -> bool:
    return is_instance(node, "keras", "Layer", "Optimizer")


def params_of(optimizer: object) -> list[Any]:
    """Of a PyTorch or MegEngine optimizer; none of anything else."""
    return [param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]]


def children(node: Any) -> Iterable[Leaf] | None:
    """One level down; None for a leaf."""
    if node is None or isinstance(node, str | bytes | int | float):
        return None
    if is_instance(node, "flax.nnx", "Variable"):
        return [frameworks.nnx.variable_leaf(node)]
    if is_array(node):
        return None
    if is_instance(node, "torch.nn", "Module"):
        return frameworks.torch.modules.children(node)
    if is_instance(node, "megengine.module", "Module"):
        return frameworks.megengine.children(node)
    if is_instance(node, "flax.nnx", "Module", "Optimizer", "Rngs", "State"):
        return frameworks.nnx.children(node)
    if is_stateful(node):
        return [Leaf("", node.state_dict())]
    return _container(node)


def _container(node: Any) -> Iterable[Leaf] | None:
    if isinstance(node, PickledModule):
        return (leaf._replace(role=node.roles.get(leaf.name)) for leaf in as_leaves(node.items()))
    if isinstance(node, Mapping):
        return as_leaves(node.items())
    if isinstance(node, list | tuple):
        return as_leaves(zip(getattr(node, "_fields", count()), node, strict=False))
    if loaded("jax") and (pairs := frameworks.jax.arrays.children(node)) is not None:
        return as_leaves(pairs)
    if dataclasses.is_dataclass(type(node)):
        return as_leaves((field.name, getattr(node, field.name)) for field in dataclasses.fields(node))
    return None


def as_leaves(pairs: Iterable[tuple[object, object]]) -> Iterator[Leaf]:
    for key, value in pairs:
        name = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
        yield Leaf(name.encode(errors="backslashreplace").decode(), value)  # a pickle may hold surrogates
