"""Finds the tensor whose signal is clearly the nearest, without measuring the distance to each.

A sketch is a few random projections of a signal's direction. Two sketches are about as far apart as their
directions, so they tell which few tensors are worth measuring. The answer is that of measuring all, but for
a chance below 10⁻¹¹ for each rival that would have changed it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from heapq import heappop, heappush
from itertools import count

import numpy as np

from conformance.steps.comparing.layouts import (
    HEAD,
    Unpaired,
    clearly_best,
    direction,
    directions_as,
    discord,
    reach,
)
from conformance.tensors.tensor import Array, Shape

_PROJECTIONS = 32
_LEAF = 1024  # tensors
_STRETCH = 2.0  # the most by which the root mean square of all projections exceeds a distance
_STRETCH_OF_ONE = 7.0  # and by which a single one does


class Neighbours:
    def __init__(self, items: Iterable[Unpaired]) -> None:
        by_shape: dict[Shape, dict[Unpaired, Array]] = defaultdict(dict)
        for item in items:
            if item.signal and (sketch := _sketch(direction([item.signal]))) is not None:
                by_shape[item.value.shape][item] = sketch
        self._trees = [_Tree(list(each), np.array(list(each.values()))) for each in by_shape.values()]

    def clearly_nearest(self, item: Unpaired, taken: Collection[Unpaired] = ()) -> Unpaired | None:
        """Opens the most promising branch, until none is left that could change the answer."""
        branches: list[tuple[float, int, _Tree, Array]] = []
        discords: dict[Unpaired, float] = {}
        latest_first = count(0, -1)

        def keep(least: float, tree: _Tree, sketch: Array) -> None:
            heappush(branches, (least, next(latest_first), tree, sketch))

        for tree in self._trees:
            for sketch in map(_sketch, directions_as(item, tree.items[0])):
                if sketch is not None:
                    keep(0.0, tree, sketch)
        while branches and branches[0][0] <= reach(discords):
            least, _, tree, sketch = heappop(branches)
            for beyond, half in tree.halves_from(sketch):
                keep(max(least, beyond), half, sketch)
            for least, other in tree.items_from(sketch):
                if least > reach(discords):
                    keep(least, tree, sketch)  # the reach may grow again
                    break
                if other not in discords and other not in taken:
                    discords[other] = discord(item, other)
        return clearly_best(discords)


class _Tree:
    """A k-d tree of tensors of one shape. It gives each part with the least discord that can be in it."""

    def __init__(self, items: list[Unpaired], sketches: Array, axis: int = 0) -> None:
        order, middle = sketches[:, axis].argsort(), len(items) // 2
        self.items, self._sketches, self._squares = items, sketches, np.square(sketches).sum(1)
        self._axis, self._median = axis, float(sketches[order[middle], axis])
        self._halves = [
            _Tree([items[i] for i in half], sketches[half], axis + 1)
            for half in (np.split(order, [middle]) if len(items) > _LEAF else ())
        ]

    def halves_from(self, sketch: Array) -> Iterator[tuple[float, "_Tree"]]:
        above = float(sketch[self._axis] - self._median) / _STRETCH_OF_ONE
        return zip((above, -above), self._halves, strict=False)

    def items_from(self, sketch: Array) -> Iterator[tuple[float, Unpaired]]:
        """Those of a leaf, the nearest first."""
        if not self._halves:
            squares = self._squares - self._sketches @ (2 * sketch) + sketch @ sketch
            for _ in self.items:  # few are asked for, so they are not sorted
                nearest = squares.argmin()
                yield math.sqrt(max(squares[nearest], 0) / _PROJECTIONS) / _STRETCH, self.items[nearest]
                squares[nearest] = math.inf


def _sketch(unit: Array) -> Array | None:
    """None for a signal of zeros, or one that is not finite: neither is near to any other."""
    sketch = unit @ _projections()[: unit.size]
    return sketch if np.isfinite(sketch).all() else None


@cache
def _projections() -> Array:
    return np.asarray(np.random.RandomState(0).standard_normal((HEAD, _PROJECTIONS)))
