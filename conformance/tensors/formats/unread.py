"""What a pickle holds of a class that we do not know: the data that would have gone into it, and no code."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from conformance.errors import InputError
from conformance.tensors.dtypes import is_integer, is_supported
from conformance.tensors.tensor import MAX_NESTING, MAX_TENSORS, LazyTensor

# Their arrays are no weights: an optimizer's state, and a script's arguments.
_NEVER_WEIGHTS = ("optax.", "argparse.")


class Parameter(LazyTensor):
    """In a PyTorch file, a `Parameter`."""


class Frozen(Parameter):
    """One that requires no gradient."""


class PickledModule(dict[str, Any]):
    """The state dict of a whole pickled module, which also knows what each tensor is for."""

    _metadata = ()  # the mark of a module's state dict
    roles: dict[str, Literal["trainable", "frozen", "buffer"]]


class Unread:
    """Takes whatever a pickle does to an object."""

    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    elements: list[Any]
    state: Any

    def __new__(cls, *arguments: object, **_: object) -> "Unread":
        made = super().__new__(cls)
        made.arguments, made.entries, made.elements, made.state = arguments, {}, [], None
        return made

    def __call__(self, *arguments: object) -> "Unread":
        return type(self)(*arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def append(self, value: object) -> None:
        self.elements.append(value)

    add = append

    def __repr__(self) -> str:
        """The same in every file, as it may be a key."""
        plain = (repr(each) for each in self.arguments if isinstance(each, str | int | float))
        return f"{name_of(self)}({', '.join(plain)})"


def unread(name: str) -> type[Unread]:
    return type(name, (Unread,), {})


def name_of(value: object) -> str:
    """That of an unread object's class, or of such a class itself."""
    return (value if isinstance(value, type) else type(value)).__name__


def attributes_of(value: Unread) -> dict[Any, Any]:
    """A class with slots has two dicts of them."""
    parts = value.state if isinstance(value.state, tuple) else (value.state,)
    return {key: each for part in parts if isinstance(part, dict) for key, each in part.items()}


def with_arrays_brought_out(tree: object) -> object:
    """An unread object that holds floats, which may be weights, gives way to its contents."""
    done: dict[int, tuple[object, object, bool]] = {}  # each node is kept, so that no other gets its id

    def walk(node: Any, depth: int) -> tuple[object, bool]:
        if isinstance(node, LazyTensor | np.ndarray):
            return node, is_supported(node.dtype) and not is_integer(node.dtype)
        if not isinstance(node, dict | list | tuple | Unread) or name_of(node).startswith(_NEVER_WEIGHTS):
            return node, False
        if depth > MAX_NESTING:
            raise InputError(f"nested more than {MAX_NESTING} deep")
        if id(node) not in done:
            done[id(node)] = node, None, False  # for a config's link back to its parent
            inner = _contents(node) if isinstance(node, Unread) else node
            keys = list(inner) if isinstance(inner, dict) else range(len(inner))
            found = [walk(inner[key], depth + 1) for key in keys]
            if isinstance(inner, tuple):
                inner = tuple(value for value, _ in found)
            else:
                for key, (value, _) in zip(keys, found, strict=True):
                    inner[key] = value
            has_floats = any(has for _, has in found)
            done[id(node)] = node, node if isinstance(node, Unread) and not has_floats else inner, has_floats
        return done[id(node)][1:]

    return walk(tree, 0)[0]


def _contents(value: Unread) -> Any:
    attributes = attributes_of(value)
    if {"_parameters", "_buffers", "_modules"} <= attributes.keys():
        return _state_dict(value)
    if named := attributes | value.entries:
        return named
    return [*value.elements, *value.arguments, value.state]


def _state_dict(module: Unread) -> PickledModule:
    found = PickledModule()
    found.roles = {}
    for count, (prefix, attributes) in enumerate(_layers(module, "", ())):
        if count > MAX_TENSORS:
            raise InputError(f"a module of more than {MAX_TENSORS:,} layers")
        skipped = attributes.get("_non_persistent_buffers_set", ())
        for name, tensor in (attributes["_parameters"] | attributes["_buffers"]).items():
            if tensor is not None and name not in skipped:
                found[prefix + name] = tensor
                if name in attributes["_buffers"]:
                    found.roles[prefix + name] = "buffer"
                elif isinstance(tensor, Parameter):
                    found.roles[prefix + name] = "frozen" if isinstance(tensor, Frozen) else "trainable"
    return found


def _layers(module: Unread, prefix: str, above: tuple[Unread, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    attributes = attributes_of(module)
    if "_parameters" not in attributes:
        raise InputError(f"the module {prefix[:-1]!r} is pickled in a way of its own; save the state dict")
    yield prefix, attributes
    for name, layer in attributes["_modules"].items():
        if layer is not None and layer not in above:
            yield from _layers(layer, f"{prefix}{name}.", (*above, module))
