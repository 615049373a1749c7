"""Images at another size or at other points: adaptive max pooling, interpolation and grid sampling."""

import numpy as np

from conformance.oracle.formula import formula
from conformance.oracle.ops import NOWHERE, as_copies, gather, rounded, rounded_gradient, split, where
from conformance.oracle.spatial import adaptive_bounds, index_table, window_max
from conformance.oracle.tensor import Tensor
from conformance.spec import AdaptiveMaxPool, Array, GridSample, Resize


def adaptive_max_pool(layer: AdaptiveMaxPool, x: Tensor) -> Tensor:
    coordinates = []
    for starts, ends in map(adaptive_bounds, x.shape[2:], layer.size):
        along = starts + np.arange((ends - starts).max())[:, None]
        coordinates.append(np.where(along < ends, along, NOWHERE))
    table = index_table(coordinates, x.shape[2:])
    cells = rounded_gradient(x, 0).reshape(*x.shape[:2], -1)
    return as_copies(overlapping_max(cells, table)).reshape(*layer.output_shape(x.shape))


@formula
def overlapping_max(cells: Tensor, table: Array) -> Tensor:
    return window_max(gather(cells, table), cells.lift(table != NOWHERE))


@formula
def resize(layer: Resize, x: Tensor) -> Tensor:
    for axis, (old, new) in enumerate(zip(x.shape[2:], layer.size, strict=True), start=2):
        x = rounded_gradient(x, new).swap(axis, -1)
        if layer.method == "nearest":
            x = as_copies(gather(x, nearest_cells(old, new)))
        else:
            x = rounded(x @ _from_rounded_centres(x, resize_weights(layer, old, new)), old)
        x = x.swap(axis, -1)
    return x


def _from_rounded_centres(x: Tensor, weights: Array) -> Tensor:
    """A centre is off by a roundoff per cell from the origin, which moves small weights as much as large."""
    reach = np.pad(weights != 0, ((1, 1), (0, 0)))
    slopes = x.lift((reach[:-2] | reach[2:] | reach[1:-1]) * weights.max(0))
    return rounded(slopes, 16 * len(weights)) - slopes + weights


@formula
def nearest_cells(old: int, new: int) -> Array:
    return np.arange(new) * old // new


@formula
def resize_weights(layer: Resize, old: int, new: int) -> Array:
    """(old, new)"""
    if layer.antialias:
        return weights_inside(layer, old, new)
    cells, weights = np.arange(-2, old + 2), np.zeros((old, new))
    np.add.at(
        weights, cells.clip(0, old - 1), _kernel(layer, cells[:, None] - centres(layer, old, new), -0.75)
    )
    return weights


def weights_inside(layer: Resize, old: int, new: int) -> Array:
    width = max(old / new, 1) if layer.antialias else 1
    weights = _kernel(layer, (np.arange(old)[:, None] - centres(layer, old, new)) / width, -0.5)
    return np.asarray(weights / weights.sum(0))


@formula
def centres(layer: Resize, old: int, new: int) -> Array:
    """Where each new cell lies among the old ones."""
    if layer.align_corners:
        return np.arange(new) * (old - 1) / max(new - 1, 1)
    return (np.arange(new) + 0.5) * old / new - 0.5


def _kernel(layer: Resize, offsets: Array, a: float) -> Array:
    """A triangle, or Keys's cubic."""
    d = np.abs(offsets)
    if layer.method == "linear":
        return np.asarray(np.maximum(1 - d, 0))
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2 * (d < 2))


@formula
def grid_sample(join: GridSample, image: Tensor, grid: Tensor) -> Tensor:
    examples, channels, height, width = image.shape
    # A point's gradient is a sum over channels, of differences between neighbouring cells.
    x, y = split(rounded(grid, 0, 4 * channels).reshape(examples, 1, -1, 2), 2)
    across, down = (
        _bilinear(_padded(join, in_cells(join, at, n), n), n) for at, n in ((x, width), (y, height))
    )
    values = ((rounded(image, 0, x.shape[2]) @ across.T) * down.T).sum(-2)
    return rounded(values, 4).reshape(*join.output_shape([image.shape, grid.shape]))


@formula
def in_cells(join: GridSample, at: Tensor, length: int) -> Tensor:
    return rounded((at * (length - join.align_corners) + (length - 1)) / 2)


def _padded(join: GridSample, at: Tensor, length: int) -> Tensor:
    """Brings a coordinate back into the image, unless there are zeros around it."""
    if join.padding == "zeros":
        return at
    if join.padding == "reflection":
        at = reflected(at, 0 if join.align_corners else -0.5, length - join.align_corners)
    return clamped(at, length - 1)


@formula
def reflected(at: Tensor, start: float, span: int) -> Tensor:
    turns = at.derive(at.xp.round((at.value - start) / (2 * span)))
    return rounded(abs(at - start - turns * (2 * span)) + start)


@formula
def clamped(at: Tensor, last: int) -> Tensor:
    return where(at > 0, where(at < last, at, last), 0)


def _bilinear(at: Tensor, length: int) -> Tensor:
    """Each cell's weight. At a cell's very centre, the slope is that towards the next."""
    d = at - np.arange(length)
    return where(d < 0, where(d < -1, 0, 1 + d), where(d < 1, 1 - d, 0))
