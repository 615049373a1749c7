"""The arithmetic by which quantisers choose a code. Each way is exact, so that one stale code shows.

A tolerance wide enough for all of them would pass a target that is many steps old.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from conformance.tensors.casts import through
from conformance.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, Dtype, bits, limits
from conformance.tensors.quantised import Grid, levels
from conformance.tensors.tensor import CHUNK, Array, LazyTensor

_SLACK = 2.0**-20  # a few roundings of float32, by which a quotient and a product with the reciprocal differ
_CLIPPED = 1 / 4  # of the codes' span: how far beyond either end a value may lie
_LEAST_CLIPPED = 3  # steps, for codes of two or three bits
_NEGLIGIBLE = 1 / 16  # of the range of a row's widest block: a block that small may get a scale of zero
_COARSE = 1 / 16  # of the codes' span, which a row's largest value has to reach
_FAINT = 1 / 256  # of a usual row: a smaller one may have met a quantiser's least scale
_HALVES = (BFLOAT16, FLOAT16)


class Band(NamedTuple):
    """Whole rows of a quantised tensor, with a value in float32 for each element."""

    grid: Grid
    codes: Array
    scale: Array
    zero: Array
    offset: Array


# Where a value lies among the codes. The last argument, -1 or 1, asks for the least or the most.
Way = Callable[[Array, Band, int], Array]


def ways_of(grid: Grid) -> Iterator[Way]:
    """The likeliest first."""
    in_float32: list[Way] = [_in_float32]
    if (
        grid.scales.dtype in _HALVES
        and set(grid.block[:-1]) <= {1}
        and not grid.codes.shape[-1] % grid.block[-1]
    ):
        in_float32 += [partial(_before_the_scale_is_rounded, fit) for fit in (0, -1, 1, None)]
    yield from in_float32
    for half in _HALVES:
        yield from (partial(_after_a_cast, half, way) for way in in_float32)
        yield from (partial(way, half) for way in (_multiplied, _divided, _divided_and_shifted))


def loosely(values: Array, band: Band, lean: int) -> Array:
    """As any arithmetic in the scales' own dtype could have it."""
    return _quotient(values, band, lean, 2 * float(limits(band.grid.scales.dtype).eps)) + band.zero


def misfits(way: Way, low: Array, high: Array, band: Band) -> Array:
    """Where no value from `low` to `high` rounds to the code."""
    if low is not high:
        low, high = np.where(band.scale < 0, high, low), np.where(band.scale < 0, low, high)
    least, most = way(low, band, -1), way(high, band, 1)
    (first, *_, last), beyond = levels(band.grid.kind), _clipped(band)
    fits = (_nearest(np.clip(least, first, last), band) <= band.codes) & (least <= last + beyond)
    fits &= (_nearest(np.clip(most, first, last), band) >= band.codes) & (most >= first - beyond)
    if not band.scale.all():
        tiny = float(limits(band.grid.scales.dtype).smallest_subnormal) * span(band.grid)
        negligible = np.maximum(max(_NEGLIGIBLE * span(band.grid), 1) * _widest(band), tiny)
        fits = np.where(band.scale == 0, np.abs(low - band.offset) <= negligible, fits)
    return np.asarray(~fits)


def coarse_blocks(grid: Grid, source: LazyTensor) -> int:
    """Those whose scale is far too large for all the rows that they lie in. Zero is then a right rounding.

    A loader that skips a shard leaves just that: codes of 0 under a scale of 1.
    """
    shape = source.shape or (1,)
    bands = source.chunks(max(CHUNK // shape[-1], 1) * shape[-1])
    largest = np.concatenate([np.abs(x.astype(FLOAT32)).reshape(-1, shape[-1]).max(axis=1) for x in bands])
    faint = _FAINT * np.median(largest[largest > 0]) if largest.any() else 0
    largest = largest.reshape(*shape[:-1], 1)
    for axis, length in enumerate(grid.block[:-1]):
        largest = np.maximum.reduceat(largest, range(0, shape[axis], length), axis)
    # Floats keep their digits under any scale, down to their smallest step.
    steps = np.diff(levels(grid.kind)).min() if grid.kind.startswith("float") else _COARSE * span(grid)
    scales = np.abs(grid.scales.load().astype(FLOAT32)).reshape(grid.counts or (1,))
    return int(np.count_nonzero((faint < largest) & (largest < steps * scales)))


def _clipped(band: Band) -> Array | float:
    """How many steps a value may lie beyond the last code. A search for good scales gives up outliers."""
    steps = math.ceil(_CLIPPED * span(band.grid))  # whole ones, as some ways have rounded already
    return max(steps, _LEAST_CLIPPED) * _widest(band) / np.abs(band.scale) if band.grid.is_foreign else steps


def _widest(band: Band) -> Array:
    """The largest scale in each row."""
    return np.asarray(np.abs(band.scale).max(axis=1, keepdims=True))


def span(grid: Grid) -> float:
    return float(levels(grid.kind)[-1] - levels(grid.kind)[0])


def _nearest(position: Array, band: Band) -> Array:
    """A tie goes to the even code. A float's exponent has no upper end here."""
    if not band.grid.kind.startswith("float"):
        return np.asarray(np.rint(position))
    kind = limits(np.dtype(getattr(ml_dtypes, band.grid.kind)))
    power = (bits(position) & 0x7F800000).view(FLOAT32)  # ml_dtypes' own cast is ten times slower
    step = np.maximum(power * np.float32(kind.eps), np.float32(kind.smallest_subnormal))
    return np.asarray(np.rint(position / step) * step)


def _quotient(values: Array, band: Band, lean: int, slack: float = _SLACK) -> Array:
    doubt = (np.abs(values) + np.abs(band.offset)) * np.float32(lean * slack)
    if band.grid.kind.startswith("float"):  # a power of two divides exactly, and a cast knows one kind of tie
        doubt *= np.frexp(band.scale)[0] != 0.5
    quotient: Array = (values - band.offset) / band.scale + doubt / np.abs(band.scale)
    return quotient


def _in_float32(values: Array, band: Band, lean: int) -> Array:
    position: Array = _quotient(values, band, lean) + band.zero
    return position + np.abs(band.zero) * np.float32(lean * _SLACK)


def _after_a_cast(half: Dtype, way: Way, values: Array, band: Band, lean: int) -> Array:
    return way(through(values, half), band, lean)


def _multiplied(half: Dtype, values: Array, band: Band, lean: int) -> Array:
    """torchao's way with 16-bit weights."""
    above = through(through(values, half) - band.offset, half)
    return np.asarray(_nearest(through(above * through(1 / band.scale, half), half), band) + band.zero)


def _divided(half: Dtype, values: Array, band: Band, lean: int) -> Array:
    return np.asarray(_nearest(_short_quotient(half, values, band, lean), band) + band.zero)


def _divided_and_shifted(half: Dtype, values: Array, band: Band, lean: int) -> Array:
    """That of compressed-tensors."""
    return through(_short_quotient(half, values, band, lean) + band.zero, half)


def _short_quotient(half: Dtype, values: Array, band: Band, lean: int) -> Array:
    above = through(through(values, half) - band.offset, half)
    return through(_quotient(above, band._replace(offset=np.zeros(1, FLOAT32)), lean), half)


def _before_the_scale_is_rounded(fit: int | None, values: Array, band: Band, lean: int) -> Array:
    """The codes were chosen by the exact scale of each block, and then that was stored in 16 bits.

    It takes the largest size to half of `span + fit`, or with no `fit` the block's range to the whole span.
    """
    grid, shape = band.grid, values.shape
    blocks = values.reshape(-1, grid.block[-1])
    least, most = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
    if not grid.offsets:
        least, most = np.minimum(least, 0), np.maximum(most, 0)
    step = (most - least) / span(grid) if fit is None else 2 * np.maximum(most, -least) / (span(grid) + fit)
    scale, offset = (np.broadcast_to(each, blocks.shape).reshape(shape) for each in (step, least))
    exact = band._replace(
        scale=np.copysign(scale, band.scale), offset=offset if grid.offsets else band.offset
    )
    eps, tiny = float(limits(grid.scales.dtype).eps), float(limits(grid.scales.dtype).smallest_subnormal)
    is_stored = (
        np.abs(used - stored) <= (eps / 2 + _SLACK) * np.abs(used) + tiny
        for used, stored in ((exact.scale, band.scale), (exact.offset, band.offset))
    )
    return np.where(np.logical_and(*is_stored), _in_float32(values, exact, lean), np.float32(np.nan))
