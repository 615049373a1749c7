"""Walks a training run: what its parts declare as state, then whatever else their attributes hold."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks import objects, random_state
from conformance.frameworks.objects import is_plain
from conformance.frameworks.resumable import View
from conformance.frameworks.trees import (
    MAX_NODES,
    Leaf,
    array_leaves,
    children,
    is_keras,
    is_module,
    is_stateful,
    params_of,
)
from conformance.tensors.arrays import is_array, is_instance
from conformance.tensors.names import dotted, unwrapped
from conformance.tensors.tensor import MAX_NESTING
from conformance.weights.resume.run_entries import Series, entries_of, held_by

_MOST_NAMES = 8  # of one object: a checkpoint may split an alias in two, but a web of objects has no end

# Declared: reached through containers, pytrees and `state_dict()` alone. Otherwise, whose attribute it is.
Source = Literal["declared", "user", "library"]


class _Visit(NamedTuple):
    leaf: Leaf
    source: Source = "declared"
    inside: tuple[int, ...] = ()  # the ids of all that it lies in


def run_leaves(view: View) -> Iterator[tuple[Leaf, Source]]:
    return _walked(view.parts, _RunWalk(view))


def run_arrays(view: View) -> Iterator[Leaf]:
    """Under every name that each has, an optimizer's references to its parameters included."""
    walk = _RunWalk(view)
    yield from (leaf for leaf, _ in _walked(view.parts, walk) if is_array(leaf.value))
    for holder in walk.references:
        for leaf in array_leaves(holder.value):
            yield Leaf(dotted(holder.name, leaf.name), leaf.value, owner=holder.owner)


def _walked(run: object, walk: "_RunWalk") -> Iterator[tuple[Leaf, Source]]:
    # A trainer's attributes are what it has; its own state_dict() is only what it remembers to save.
    is_trainer = not (is_module(run) or is_keras(run) or isinstance(run, Mapping | list | tuple))
    held = objects.attributes(run) if is_trainer else None
    start = _Visit(Leaf("", held), inside=(id(run),)) if held else _Visit(Leaf("", run))
    names = set()
    for leaf in walk.down(start):
        names.add(unwrapped(leaf.name))
        yield leaf, "declared"
    while walk.waiting:
        visit = walk.waiting.popleft()
        yield from ((leaf, visit.source) for leaf in walk.down(visit) if unwrapped(leaf.name) not in names)


class _RunWalk:
    def __init__(self, view: View) -> None:
        self.view = view
        self.references: list[Leaf] = []  # to modules and tensors that have another name
        self.waiting: deque[_Visit] = deque()  # attributes, so that a model goes by its declared name
        self.known: dict[int, object] = {}  # modules, their tensors, and all that has a state_dict()
        self.visits: dict[int, list[object]] = defaultdict(list)  # held, so that no id is used again
        self.count = 0

    def down(self, visit: _Visit) -> Iterator[Leaf]:
        leaf, value, declared = visit.leaf, visit.leaf.value, visit.source == "declared"
        self.count += 1
        if self.count > MAX_NODES:
            raise InputError(f"the run has more than {MAX_NODES:,} entries; keep data outside it")
        if id(value) in visit.inside or (not is_plain(value) and self.view.is_outside(value)):
            return
        if not declared and id(value) in self.known:
            if is_instance(value, "torch.nn", "Module", "Parameter"):
                self.references.append(Leaf(leaf.name, value))
            return
        if is_instance(value, "torch.optim", "Optimizer"):
            self.references.append(Leaf(dotted(leaf.name, "params"), params_of(value), owner=value))
        if is_stateful(value) or (leaf.role and is_instance(value, "torch", "Tensor")):
            self.known[id(value)] = value
        if is_instance(value, "flax.nnx", "Intermediate"):  # sown for the caller to look at
            return
        if is_plain(value) or isinstance(value, Series) or len(visit.inside) > MAX_NESTING:
            yield leaf
            return
        inside = (*visit.inside, id(value))
        parts, rest = _parts(leaf, declared), self._attributes(leaf)
        if parts is None and (rest is None or is_array(value) or _is_dataset(value)):
            yield leaf
        owner = value if leaf.owner is None and is_stateful(value) and not is_keras(value) else leaf.owner
        for part in parts or ():
            name, role = dotted(leaf.name, part.name), part.role or leaf.role
            below = Leaf(name, part.value, role, part.transient or leaf.transient, owner)
            yield from self.down(_Visit(below, visit.source, inside))
        for name, held, holder in rest or ():
            if name.rpartition(".")[2] in self.view.machinery or self.view.is_outside(holder):
                continue
            source: Source = "library" if objects.is_installed(type(holder)) else "user"
            self.waiting.append(_Visit(Leaf(dotted(leaf.name, name), held, owner=owner), source, inside))

    def _attributes(self, leaf: Leaf) -> Iterable[tuple[str, Any, object]] | None:
        """Each with its name and its holder. None for an object that cannot be looked into."""
        value = leaf.value
        if _is_dataset(value):
            with suppress(NotImplementedError, TypeError):  # it need not have a length
                return [("length", len(value), value)]
        if is_keras(value) or _is_whole(value):
            return None
        if is_instance(value, "torch.nn", "Module"):
            self.known |= frameworks.torch.modules.layers(value)
            return frameworks.torch.modules.attributes(value)
        held = objects.captured(value)
        if held is None and (held := held_by(value, leaf.name)) is None:
            return None
        self.visits[id(value)].append(value)
        is_worn = len(self.visits[id(value)]) > _MOST_NAMES
        return [] if is_worn else [(name, each, value) for name, each in held.items()]


def _is_whole(value: object) -> bool:
    return random_state.own_state(value) is not None or _is_dataset(value)


def _is_dataset(value: object) -> bool:
    """It may be huge, and where one is indexed, the position is the sampler's."""
    package = "torch.utils.data"
    is_indexed = is_instance(value, package, "Dataset") and not is_instance(value, package, "IterableDataset")
    return is_indexed and not is_stateful(value)


def _parts(leaf: Leaf, declared: bool) -> list[Leaf] | None:
    """What a value holds other than in its attributes."""
    value = leaf.value
    if _is_whole(value):
        return None
    if is_keras(value):
        return frameworks.keras.children(value)
    entries = entries_of(value, declared)
    if entries is None:
        return _children(leaf)
    return entries + (_children(leaf) or []) if is_stateful(value) else entries


def _children(leaf: Leaf) -> list[Leaf] | None:
    value = leaf.value
    try:
        found = children(value)
        return None if found is None else list(found)
    except Exception as error:
        is_absent = isinstance(error, AttributeError | NotImplementedError)  # as in Accelerate's loaders
        is_vital = is_module(value) or is_instance(value, "torch.optim", "Optimizer")
        if not is_vital and (is_absent or not objects.is_installed(type(value))):
            return None  # the user's own object is read by its attributes
        raise InputError(
            f"cannot read the state of {leaf.name or 'the run'} ({type(value).__name__}): {error}"
        ) from error
