"""Walks a training run: what its parts declare as state, then whatever else their attributes hold."""

import array
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from conformance.errors import InputError
from conformance.weights import objects, random_state
from conformance.weights.arrays import is_array
from conformance.weights.names import unwrapped
from conformance.weights.trees import (
    MAX_DEPTH,
    MAX_NODES,
    Leaf,
    children,
    is_instance,
    is_module,
    is_stateful,
)

_MOST_NAMES = 8  # of one object: a checkpoint may split an alias in two, but a web of objects has no end


class Series(NamedTuple):
    """A collection of plain values, compared as one."""

    values: object


class _Place(NamedTuple):
    leaf: Leaf
    inside: tuple[int, ...] = ()  # the ids of all that it lies in


def run_leaves(run: object) -> Iterator[tuple[Leaf, bool]]:
    """Each leaf, and whether it is declared: reached through containers, pytrees and `state_dict()` alone."""
    walk = _Walk()
    # A trainer's attributes are what it has; its own state_dict() is only what it remembers to save.
    is_trainer = not (is_module(run) or _is_keras(run) or isinstance(run, Mapping | list | tuple))
    held = objects.attributes(run) if is_trainer else None
    start = _Place(Leaf("", held), (id(run),)) if held else _Place(Leaf("", run))
    names = set()
    for leaf in walk.down(start, declared=True):
        names.add(unwrapped(leaf.name))
        yield leaf, True
    while walk.waiting:
        for leaf in walk.down(walk.waiting.popleft(), declared=False):
            if unwrapped(leaf.name) not in names:
                yield leaf, False


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, Number | str | bytes)


class _Walk:
    def __init__(self) -> None:
        self.waiting: deque[_Place] = deque()  # attributes, so that a model goes by its declared name
        self.known: dict[int, object] = {}  # modules, their tensors, and all that has a state_dict()
        self.visits: Counter[int] = Counter()
        self.count = 0

    def down(self, place: _Place, *, declared: bool) -> Iterator[Leaf]:
        leaf, value = place.leaf, place.leaf.value
        self.count += 1
        if self.count > MAX_NODES:
            raise InputError(f"the run has more than {MAX_NODES:,} entries; keep data outside it")
        if id(value) in place.inside or (not declared and id(value) in self.known):
            return
        if is_stateful(value) or (leaf.role and is_instance(value, "torch", "Tensor")):
            self.known[id(value)] = value
        if is_instance(value, "flax.nnx", "Intermediate"):  # sown for the caller to look at
            return
        if (series := _as_series(value, declared)) is not None:
            yield leaf._replace(value=series)
            return
        if _is_whole(value) or len(place.inside) > MAX_DEPTH:
            yield leaf
            return
        inside = (*place.inside, id(value))
        parts, rest = _parts(value), self._attributes(leaf)
        if parts is None and rest is None:
            yield leaf
        owner = value if leaf.owner is None and is_stateful(value) and not _is_keras(value) else leaf.owner
        for part in parts or ():
            name, role = objects.joined(leaf.name, part.name), part.role or leaf.role
            below = Leaf(name, part.value, role, part.transient or leaf.transient, owner)
            yield from self.down(_Place(below, inside), declared=declared)
        self.waiting.extend(
            _Place(Leaf(objects.joined(leaf.name, name), held, owner=owner), inside)
            for name, held in rest or ()
        )

    def _attributes(self, leaf: Leaf) -> Iterable[tuple[str, Any]] | None:
        """None for an object that cannot be looked into."""
        value = leaf.value
        if is_instance(value, "torch.nn", "Module") and not _is_keras(value):
            self.known |= {id(each): each for each in value.modules()}
            return _module_attributes(value)
        if isinstance(value, Mapping | list | tuple | deque) or _is_keras(value):
            return None
        if (
            is_stateful(value)
            and not is_module(value)
            and any(map(objects.is_installed, type(value).__mro__))
        ):
            return None  # a library knows what of its optimizer is state
        held = objects.captured(value)
        if held is None:
            if objects.is_closed(value, leaf.name):
                return None
            held = _readable(value)
            if not held and (objects.is_installed(type(value)) or not hasattr(value, "__dict__")):
                return None
        self.visits[id(value)] += 1
        return held.items() if self.visits[id(value)] <= _MOST_NAMES else ()


def _is_whole(value: object) -> bool:
    if is_instance(value, "flax.nnx", "Variable"):
        return False
    return (
        is_plain(value) or is_array(value) or random_state.own_state(value) is not None or _is_dataset(value)
    )


def _is_dataset(value: object) -> bool:
    """It may be huge, and where one is indexed, the position is the sampler's."""
    package = "torch.utils.data"
    is_indexed = is_instance(value, package, "Dataset") and not is_instance(value, package, "IterableDataset")
    return is_indexed and not is_stateful(value)


def _is_keras(value: object) -> bool:
    return is_instance(value, "keras", "Layer", "Optimizer")


def _parts(value: Any) -> Iterable[Leaf] | None:
    if _is_keras(value):  # by position, as Keras numbers its layers anew in each build
        optimizer = getattr(value, "optimizer", None)
        found = [Leaf(f"weights.{index}", each.value) for index, each in enumerate(value.variables)]
        return found if optimizer is None else [*found, Leaf("optimizer", optimizer)]
    if isinstance(value, deque):
        return children(list(value))
    if isinstance(value, dict) and not is_stateful(value):
        return (Leaf(name, held) for name, held in objects.labelled(value.items()))
    try:
        return children(value)
    except (
        AttributeError,
        NotImplementedError,
    ):  # Accelerate's loaders have a state_dict() that seldom works
        if is_module(value):
            raise
        return None


def _module_attributes(module: Any) -> Iterator[tuple[str, Any]]:
    machinery = vars(sys.modules["torch.nn"].Module()).keys() - {"training"}
    for prefix, each in module.named_modules():
        if not _is_keras(each):
            held = _readable(each).items()
            yield from (
                (objects.joined(prefix, name), value) for name, value in held if name not in machinery
            )


def _readable(value: object) -> dict[str, Any]:
    """A library's private attributes are its caches and handles."""
    hidden = "_" if objects.is_installed(type(value)) else ("_pytree__", "_object__")  # the last are NNX's
    return {name: held for name, held in objects.attributes(value).items() if not name.startswith(hidden)}


def _as_series(value: object, declared: bool) -> Series | None:
    if declared and isinstance(value, list | tuple):
        return None
    if isinstance(value, Enum | np.dtype) or is_instance(value, "torch", "dtype", "device", "qscheme"):
        return None if is_plain(value) else Series(str(value))
    if isinstance(value, bytearray | array.array):
        return Series(bytes(value))
    if isinstance(value, set | frozenset) and all(map(is_plain, value)):
        return Series(frozenset(value))
    if isinstance(value, list | tuple | deque) and all(map(is_plain, value)):
        return Series(tuple("nan" if each != each else each for each in value))
    return None
