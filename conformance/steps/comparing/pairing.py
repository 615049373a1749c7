"""Finds which tensor of the candidate is which of the reference. What is not decided stays open."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from conformance.steps.comparing.layouts import Unpaired, find_rule
from conformance.steps.comparing.neighbours import Neighbours
from conformance.steps.recording.stored import Recording
from conformance.tensors import dtypes
from conformance.tensors.casts import cast
from conformance.tensors.name_map import NameMap, Rule, apply_map
from conformance.tensors.tensor import LazyTensor, Tensors
from conformance.tensors.values import combined

_Group = tuple[list[Unpaired], list[Unpaired]]  # sources and targets that belong together
_Kin = Mapping[str, set[str]]  # of each module, those of either side with which it has a pair


@dataclass(frozen=True)
class Pairing:
    name_map: NameMap
    origins: dict[str, tuple[str, ...]]  # of each paired tensor of the candidate
    open: tuple[list[Unpaired], list[Unpaired]]  # in the reference, and in the candidate
    dtype: dtypes.Dtype  # in which starting values are compared
    notes: list[str]

    @cached_property
    def sources(self) -> dict[str, str]:
        """A partner of each paired tensor of the reference."""
        return {source: target for target, sources in self.origins.items() for source in sources}

    def translate(self, tensors: Tensors) -> Tensors:
        """From the reference's names and layouts to the candidate's."""
        made = apply_map(self.name_map, {name: x for name, x in tensors.items() if name in self.sources})
        return {
            name: x for name, x in made.tensors.items() if isinstance(x, LazyTensor) and name in self.origins
        }


def pair(reference: Recording, candidate: Recording, given: NameMap) -> Pairing:
    """The given rules hold; the rest is found by starting values, and by signals where those tie."""
    starts = (side.start[name].dtype for side in (reference, candidate) for name in side.manifest.params)
    dtype = min(filter(_is_float, starts), key=dtypes.precision, default=dtypes.FLOAT32)
    sources, targets = _items(reference, dtype, given), _items(candidate, dtype, given)
    mapped = apply_map(given, {name: item.value for name, item in sources.items()})
    ruled = {name: origin for name, origin in mapped.origins.items() if name in mapped.ruled}
    search = _Search(sources, targets)
    for name, origin in ruled.items():
        search.settle(origin, [name])
    search.run()
    unused = set(mapped.unused)
    used = tuple(rule for rule in given.tensor if rule not in unused)
    return Pairing(
        NameMap(ignore=given.ignore, tensor=(*used, *search.rules)),
        search.origins,
        (list(search.sources.values()), list(search.targets.values())),
        dtype,
        mapped.notes,
    )


def narrowed(tensor: LazyTensor, dtype: dtypes.Dtype) -> LazyTensor:
    return cast(tensor, dtype if _is_float(tensor.dtype) else np.dtype(np.int64))


def owner(name: str) -> str:
    return name.rpartition(".")[0]


class _Search:
    def __init__(self, sources: dict[str, Unpaired], targets: dict[str, Unpaired]) -> None:
        self.sources, self.targets = sources, targets  # still to pair
        self.rules: list[Rule] = []
        self.origins: dict[str, tuple[str, ...]] = {}
        self._kin: _Kin = defaultdict(set)

    def run(self) -> None:
        namesakes = self._namesakes()
        self._accept(group for group in namesakes if group[0][0].key == group[1][0].key)
        while self._accept(self._singles()) or self._accept(self._fusions()):
            pass  # each pair may settle a tie among the rest
        for (source,), (target,) in self._namesakes():
            if source.value.shape == target.value.shape:  # the setup stage will say that they differ
                self._add(Rule(source.name, target.name))

    def settle(self, sources: Iterable[str], targets: Iterable[str]) -> None:
        sources = tuple(sources)
        for name in sources:
            self.sources.pop(name, None)
        for name in targets:
            self.targets.pop(name, None)
            self.origins[name] = sources
            for source in sources:
                if owner(source) and owner(name):
                    self._kin[owner(source)].add(owner(name))
                    self._kin[owner(name)].add(owner(source))

    def _add(self, rule: Rule) -> None:
        self.rules.append(rule)
        self.settle(rule.sources, rule.targets)

    def _accept(self, proposed: Iterable[_Group]) -> bool:
        groups, before = list(proposed), len(self.rules)
        claims = Counter(item for sources, targets in groups for item in (*sources, *targets))
        for sources, targets in groups:
            if all(claims[item] == 1 for item in (*sources, *targets)) and (
                rule := find_rule(sources, targets)
            ):
                self._add(rule)
        return len(self.rules) > before

    def _namesakes(self) -> list[_Group]:
        return [([item], [self.targets[name]]) for name, item in self.sources.items() if name in self.targets]

    def _singles(self) -> Iterator[_Group]:
        rivals, pool = Counter(item.key for item in self.sources.values()), self._by_key(self.targets)
        for item in self.sources.values():
            if item.key in pool and (
                partner := pool[item.key].partner(item, unrivalled=rivals[item.key] == 1)
            ):
                yield [item], [partner]

    def _fusions(self) -> Iterator[_Group]:
        yield from (([whole], parts) for whole, parts in self._divided(self.sources, self.targets))
        yield from ((parts, [whole]) for whole, parts in self._divided(self.targets, self.sources))

    def _divided(
        self, wholes: dict[str, Unpaired], others: dict[str, Unpaired]
    ) -> Iterator[tuple[Unpaired, list[Unpaired]]]:
        pool, sizes = self._by_key(others), {item.value.size for item in others.values()}
        for whole in wholes.values():
            found = {
                tuple(parts)
                for axis, lengths in _cuts(whole.value, sizes)
                if (parts := _parts(whole.split(axis, lengths), pool))
            }
            if len(found) == 1:
                yield whole, list(found.pop())

    def _by_key(self, items: dict[str, Unpaired]) -> dict[object, "_Equals"]:
        found: dict[object, list[Unpaired]] = defaultdict(list)
        for item in items.values():
            found[item.key].append(item)
        return {key: _Equals(equals, self._kin) for key, equals in found.items()}


class _Equals:
    """The open tensors of one side that start with the same values. It holds until the next pair is made."""

    def __init__(self, items: list[Unpaired], kin: _Kin) -> None:
        self._items, self._kin = items, kin
        self._related: dict[str, set[str]] = {}  # of a module's kin, those that own some of these

    def partner(
        self, item: Unpaired, taken: Collection[Unpaired] = (), *, unrivalled: bool
    ) -> Unpaired | None:
        """The only one, the one with its signal, or the only one of its kin."""
        if unrivalled and (only := _only(self._items, taken)):
            return only
        return self._neighbours.clearly_nearest(item, taken) or _only(self._kin_of(owner(item.name)), taken)

    def _kin_of(self, module: str) -> Iterator[Unpaired]:
        if module not in self._related:
            self._related[module] = self._by_owner.keys() & self._kin[module]
        return (item for each in self._related[module] for item in self._by_owner[each])

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self._items)

    @cached_property
    def _by_owner(self) -> dict[str, list[Unpaired]]:
        found = defaultdict(list)
        for item in self._items:
            found[owner(item.name)].append(item)
        return found


def _only(items: Iterable[Unpaired], taken: Collection[Unpaired]) -> Unpaired | None:
    free = list(islice((item for item in items if item not in taken), 2))
    return free[0] if len(free) == 1 else None


def _parts(slices: list[Unpaired], pool: Mapping[object, _Equals]) -> list[Unpaired]:
    if not all(piece.key in pool for piece in slices):
        return []
    found: dict[Unpaired, Unpaired] = {}
    for piece in slices * 2:  # a key's bias has no gradient to know it by, so it is what the others leave
        if piece not in found and (
            partner := pool[piece.key].partner(piece, found.values(), unrivalled=not piece.is_constant)
        ):
            found[piece] = partner
    return [found[piece] for piece in slices] if len(found) == len(slices) else []


def _cuts(whole: LazyTensor, sizes: set[int]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Into parts of these sizes: two to four equal ones, or a query with a smaller key and value."""
    for axis, length in enumerate(whole.shape if whole.size else ()):
        slab = whole.size // length
        possible = sorted(size // slab for size in sizes if size and size % slab == 0)
        yield from (
            (axis, (part,) * (length // part))
            for part in possible
            if length in (2 * part, 3 * part, 4 * part)
        )
        yield from (
            (axis, (length - 2 * part, part, part))
            for part in possible
            if part < length - 2 * part in possible
        )


def _items(recording: Recording, dtype: dtypes.Dtype, given: NameMap) -> dict[str, Unpaired]:
    first, buffers = recording.steps[0], recording.manifest.buffers
    moves = {name: _move(first.before[name], first.after[name]) for name in buffers}
    signals = first.under("grad") | moves
    return {
        name: Unpaired(name, name in moves, narrowed(first.before[name], dtype), signals.get(name))
        for name in recording.manifest.params + buffers
        if not given.ignores(name)
    }


def _move(before: LazyTensor, after: LazyTensor) -> LazyTensor | None:
    if before.shape != after.shape:
        return None
    # A mask's infinities stay as they are.
    return combined(lambda old, new: np.where(new == old, 0, new - old), before, after)


def _is_float(dtype: dtypes.Dtype) -> bool:
    return not dtypes.is_integer(dtype)
