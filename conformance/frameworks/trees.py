"""Walks modules, optimizers and nested containers down to their named leaves."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Literal, NamedTuple

from conformance.errors import InputError
from conformance.tensors.arrays import is_array
from conformance.tensors.loaded import is_instance
from conformance.tensors.names import dotted, unwrapped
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
        if depth > MAX_NESTING:
            raise InputError(f"nested more than {MAX_NESTING} deep, or in a circle")
        if next(visits) > MAX_NODES:
            raise InputError(f"more than {MAX_NODES:,} entries")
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


def is_stateful(node: object) -> bool:
    return callable(getattr(type(node), "state_dict", None)) or is_instance(
        node, "flax.nnx", "Module", "Optimizer"
    )


def is_module(node: object) -> bool:
    return any(
        is_instance(node, package, "Module") for package in ("torch.nn", "megengine.module", "flax.nnx")
    )


def children(node: Any) -> Iterable[Leaf] | None:
    """One level down; None for a leaf."""
    if node is None or isinstance(node, str | bytes | int | float):
        return None
    if is_instance(node, "flax.nnx", "Variable"):
        return [_nnx_variable(node)]
    if is_array(node):
        return None
    if is_instance(node, "torch.nn", "Module"):
        return _torch_module(node)
    if is_instance(node, "megengine.module", "Module"):
        return _megengine_module(node)
    if is_instance(node, "flax.nnx", "Module", "Optimizer", "Rngs"):
        return _nnx_state(sys.modules["flax.nnx"].state(node))
    if is_instance(node, "flax.nnx", "State"):
        return _nnx_state(node)
    if is_stateful(node):
        return [Leaf("", node.state_dict())]
    return _container(node)


def _container(node: Any) -> Iterable[Leaf] | None:
    if isinstance(node, Mapping):
        return _named(node.items())
    if isinstance(node, list | tuple):
        return _named(zip(getattr(node, "_fields", count()), node, strict=False))
    if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([node]):
        pairs, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
        return _named((_jax_key(path[0]), child) for path, child in pairs)
    if dataclasses.is_dataclass(type(node)):
        return _named((field.name, getattr(node, field.name)) for field in dataclasses.fields(node))
    return None


def _torch_module(module: Any) -> Iterator[Leaf]:
    # Wrappers rename tensors in state_dict() but not in named_parameters(), so plain names link the two.
    buffers = {unwrapped(name): value for name, value in module.named_buffers(remove_duplicate=False)}
    roles: dict[str, Role] = dict.fromkeys(buffers, "buffer")
    statistics = _keras_state(module)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        fixed: Role = "buffer" if id(parameter) in statistics else "frozen"
        roles[unwrapped(name)] = "trainable" if parameter.requires_grad else fixed
    for name, value in module.state_dict(keep_vars=True).items():
        buffers.pop(unwrapped(name), None)
        yield Leaf(name, value, "buffer" if name.endswith("_extra_state") else roles.get(unwrapped(name)))
    for name, value in buffers.items():
        yield Leaf(name, value, "buffer", transient=True)


def _keras_state(module: Any) -> set[int]:
    """Keras keeps moving statistics and seeds in parameters. Unlike frozen weights, they never trained."""
    layers = [each for each in module.modules() if is_instance(each, "keras", "Layer")]
    variables = {id(each): each for layer in layers for each in layer.variables}
    # No public list tells the two apart once a layer is frozen.
    weights = {
        id(each)
        for outer in layers
        for layer in outer._flatten_layers()
        for each in layer._trainable_variables
    }
    return {id(each.value) for key, each in variables.items() if key not in weights}


def _megengine_module(module: Any) -> Iterator[Leaf]:
    # By name, as state_dict() flattens the parameters of normalisation layers into plain tensors.
    buffers = dict(module.named_buffers())
    for name, value in module.state_dict(keep_var=True).items():
        yield Leaf(name, value, "buffer" if name in buffers else None)


def _nnx_state(state: Any) -> Iterator[Leaf]:
    """Beside a Param, a plain array is not trained."""
    held = sys.modules["jax"].tree_util.tree_leaves(state, lambda x: is_instance(x, "flax.nnx", "Variable"))
    role: Role | None = "buffer" if any(is_instance(each, "flax.nnx", "Param") for each in held) else None
    return (leaf._replace(role=role) for leaf in _named(state.items()))


def _nnx_variable(variable: Any) -> Leaf:
    role: Role = "trainable" if is_instance(variable, "flax.nnx", "Param") else "buffer"
    value = variable.get_value() if hasattr(type(variable), "get_value") else variable.value
    return Leaf("", value, role, transient=is_instance(variable, "flax.nnx", "RngState", "Intermediate"))


def _jax_key(key: object) -> object:
    return next((getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field)), key)


def _named(pairs: Iterable[tuple[object, object]]) -> Iterator[Leaf]:
    for key, value in pairs:
        name = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
        yield Leaf(name.encode(errors="backslashreplace").decode(), value)  # a pickle may hold surrogates
