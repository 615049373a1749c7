"""Finds the transposes, reshapes, splits and joins that turn some tensors into others."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, permutations
from operator import mul
from typing import TypeVar

import numpy as np

from conformance.errors import InputError
from conformance.results.finding import LIMIT
from conformance.tensors import views
from conformance.tensors.dtypes import bits
from conformance.tensors.name_map import Rule, rearrange
from conformance.tensors.tensor import Array, LazyTensor, Shape
from conformance.tensors.values import equal

_MOST_AXES = 5  # whose orders are all tried
HEAD = 1 << 14  # elements of a signal that are enough to recognise it
_ALIKE = 2.0**-12  # directions closer than this are one, to rounding
_MIXER = np.uint64(0x9E3779B97F4A7C15)

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Unpaired:
    """A tensor to pair, or a piece of one."""

    name: str
    is_buffer: bool
    value: LazyTensor  # at the start
    signal: LazyTensor | None  # what tells equal values apart: the first gradient, or a buffer's first move

    @cached_property
    def key(self) -> tuple[bool, int, int]:
        """The same for the same values in any order."""
        total = 0
        for chunk in self.value.chunks():
            mixed = bits(chunk).astype(np.uint64) * _MIXER
            mixed ^= mixed >> np.uint64(29)
            total += int(mixed.sum())
        return self.is_buffer, self.value.size, total % 2**64

    @cached_property
    def is_constant(self) -> bool:
        return all((chunk == self.value.read(0, 1)).all() for chunk in self.value.chunks())

    def split(self, axis: int, sizes: Sequence[int]) -> list["Unpaired"]:
        signals = views.split(self.signal, axis, sizes) if self.signal else [None] * len(sizes)
        slices = zip(views.split(self.value, axis, sizes), signals, strict=True)
        return [Unpaired(self.name, self.is_buffer, *piece) for piece in slices]


def find_rule(sources: Sequence[Unpaired], targets: Sequence[Unpaired]) -> Rule | None:
    """The one way to get the targets' values from the sources', if the records single one out."""
    fitting = [rule for rule in _rules(sources, targets) if _reproduces(rule, sources, targets)]
    if len(fitting) == 1 or not all(item.signal for item in (*sources, *targets)):
        return next(iter(fitting), None)  # a tensor without a signal never moves, so any fit stays one
    return clearly_best({rule: _discord(rule, sources, targets) for rule in fitting})


def discord(source: Unpaired, target: Unpaired) -> float:
    """How unlike the signals are, in the layout that suits them best."""
    return min((_discord(rule, [source], [target]) for rule in _rules([source], [target])), default=math.inf)


def clearly_best(discords: dict[T, float]) -> T | None:
    ranked = sorted(discords, key=discords.__getitem__)
    best, second = [*(discords[each] for each in ranked[:2]), 1.0, 1.0][:2]
    return ranked[0] if (best + _ALIKE) * LIMIT < min(second, 1.0) else None


def reach(discords: dict[T, float]) -> float:
    """The largest discord with which one more candidate could change what `clearly_best` says."""
    best = min(discords.values(), default=1.0)
    return min(best, 1.0) / LIMIT - _ALIKE if clearly_best(discords) is None else (best + _ALIKE) * LIMIT


def direction(tensors: Sequence[LazyTensor]) -> Array:
    """Of unit length, so that a wrong scale does not hide a partner."""
    head = np.concatenate([tensor.read(0, min(tensor.size, HEAD)).astype(np.float64) for tensor in tensors])
    return np.asarray(head / np.linalg.norm(head))


def directions_as(source: Unpaired, target: Unpaired) -> Iterator[Array]:
    """Of the source's signal, in each layout that gives the target's shape."""
    for rule in _rules([source], [target]):
        with suppress(InputError):
            if source.signal:
                yield direction(rearrange(rule, [source.signal]))


def _rules(sources: Sequence[Unpaired], targets: Sequence[Unpaired]) -> Iterator[Rule]:
    names = [side[0].name if len(side) == 1 else tuple(x.name for x in side) for side in (sources, targets)]
    shape, wanted = sources[0].value.shape, [item.value.shape for item in targets]
    for axis in range(len(shape)) if len(sources) + len(targets) > 2 else (0,):
        piece, sizes = list(shape), None
        if len(sources) > 1:
            piece[axis] = targets[0].value.size * shape[axis] // sources[0].value.size
        if len(targets) > 1:
            lengths = tuple(math.prod(each) * shape[axis] // sources[0].value.size for each in wanted)
            piece[axis], sizes = lengths[0], lengths if len(set(lengths)) > 1 else None
        for order in _orders(tuple(piece), wanted[0]):
            is_shaped = tuple(piece[i] for i in order) == wanted[0]
            reshape = tuple(each[0] if len(set(each)) == 1 else -1 for each in zip(*wanted, strict=False))
            transpose = False if order == tuple(sorted(order)) else len(order) == 2 or order
            yield Rule(names[0], names[1], axis, sizes, transpose, None if is_shaped else reshape)


def _orders(shape: Shape, wanted: Shape) -> list[tuple[int, ...]]:
    """Orders of the axes after which merging or splitting some gives the wanted shape. No two act alike."""
    axes = range(len(shape))
    orders = permutations(axes) if len(shape) <= _MOST_AXES else [tuple(axes)]
    found: dict[tuple[int, ...], tuple[int, ...]] = {}
    wanted_cuts = {1, *accumulate(wanted, mul)}
    for order in sorted(orders, key=lambda order: tuple(shape[i] for i in order) != wanted):
        cuts = {1, *accumulate((shape[i] for i in order), mul)}
        if cuts <= wanted_cuts or wanted_cuts <= cuts:
            found.setdefault(tuple(i for i in order if shape[i] > 1), order)
    return list(found.values())


def _reproduces(rule: Rule, sources: Sequence[Unpaired], targets: Sequence[Unpaired]) -> bool:
    try:
        made = rearrange(rule, [item.value for item in sources])
    except InputError:
        return False
    return all(equal(piece, item.value) for piece, item in zip(made, targets, strict=True))


def _discord(rule: Rule, sources: Sequence[Unpaired], targets: Sequence[Unpaired]) -> float:
    ours, theirs = ([item.signal for item in side if item.signal] for side in (sources, targets))
    if len(ours) < len(sources) or len(theirs) < len(targets):
        return math.inf
    try:
        first, second = direction(rearrange(rule, ours)), direction(theirs)
    except InputError:
        return math.inf
    apart = float(np.linalg.norm(first - second))
    return apart if math.isfinite(apart) else math.inf
