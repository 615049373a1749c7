"""Judges a tensor that should be a rounding of another, where several kinds of arithmetic are right.

One of them has to explain every element.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from conformance.results.finding import Finding, Place
from conformance.tensors import quantisers
from conformance.tensors.casts import through
from conformance.tensors.dtypes import FLOAT32
from conformance.tensors.quantised import Grid, grid_of
from conformance.tensors.tensor import CHUNK, Array, Bounds, LazyTensor

_GLANCE = 1 << 14  # elements of the first span, which is enough to rule out most ways
_Span = tuple[int, int]
_Test = Callable[[_Span], Array]  # true for each element that is no such rounding


class Rounding(NamedTuple):
    """For an expected value that is itself computed: the bounds of each right way to compute it."""

    bounds: Sequence[Bounds] = ()


@dataclass
class ByRounding:
    at: Place
    count: int
    differing: int  # under the arithmetic that comes closest
    is_near: bool  # an arithmetic that we do not know could explain those

    @property
    def ok(self) -> bool:
        return not self.differing

    def finding(self) -> Finding:
        message = (
            "" if self.ok else f"{self.differing:,} of {self.count:,} elements are no rounding of the source"
        )
        share = self.differing / self.count
        return Finding(stage=self.at.stage, tensor=self.at.tensor, ok=self.ok, message=message, share=share)


def by_rounding(observed: LazyTensor, expected: LazyTensor, spread: Rounding, at: Place) -> ByRounding:
    width, grid = (*observed.shape[-1:], 1)[0], grid_of(observed)
    step = max(CHUNK // width, 1) * width
    edges = [0, *range(max(_GLANCE // width, 1) * width, observed.size, step), observed.size]
    spans, bounds = list(pairwise(edges)), spread.bounds or [(expected, expected)]
    bands = _bands(grid, width) if grid else None

    def tests(ways: Sequence[quantisers.Way]) -> Iterator[_Test]:
        for each in bounds:
            if bands is None:
                yield partial(_outside, observed, each)
            else:
                yield from (partial(_off_grid, bands, way, each) for way in ways)

    closest = _closest(tests(list(quantisers.ways_of(grid)) if grid else ()), spans)
    if closest is None:
        return ByRounding(at, observed.size, 0, is_near=True)
    is_foreign = grid is not None and grid.is_foreign and grid.scales.dtype.itemsize == 2
    is_near = is_foreign and _closest(tests([quantisers.loosely]), spans) is None
    return ByRounding(at, observed.size, sum(int(np.count_nonzero(closest(x))) for x in spans), is_near)


def _closest(tests: Iterator[_Test], spans: list[_Span]) -> _Test | None:
    """None if one fits throughout. Each is tried only up to its first misfit."""
    reached: dict[_Test, tuple[int, int]] = {}
    for test in tests:
        counts = ((index, -int(np.count_nonzero(test(span)))) for index, span in enumerate(spans))
        if (first := next((each for each in counts if each[1]), None)) is None:
            return None
        reached[test] = first
    return max(reached, key=reached.__getitem__)


def _outside(observed: LazyTensor, bounds: Bounds, span: _Span) -> Array:
    low, high = (through(each.read(*span), observed.dtype) for each in bounds)
    values = observed.read(*span).astype(low.dtype)
    return np.logical_not((low <= values) & (values <= high))


def _bands(grid: Grid, width: int) -> Callable[[_Span], quantisers.Band]:
    parts = grid.by_element()

    @lru_cache(2)  # the first spans, on which most ways fail
    def band(span: _Span) -> quantisers.Band:
        return quantisers.Band(grid, *(part.read(*span).reshape(-1, width) for part in parts))

    return band


def _off_grid(
    bands: Callable[[_Span], quantisers.Band], way: quantisers.Way, bounds: Bounds, span: _Span
) -> Array:
    band = bands(span)
    read = {each: each.read(*span).astype(FLOAT32).reshape(band.codes.shape) for each in set(bounds)}
    return quantisers.misfits(way, read[bounds[0]], read[bounds[1]], band)
