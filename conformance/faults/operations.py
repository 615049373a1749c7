"""Faults of resizing, grid sampling, scattering and the options of embedding tables."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from conformance import spec
from conformance.faults.fault import Fault, setting
from conformance.faults.layers import with_gradient_of
from conformance.oracle import indexing, sampling, tables
from conformance.oracle.formula import replacing
from conformance.oracle.ops import NOWHERE, first_largest, gather, ties, where
from conformance.oracle.tensor import Tensor
from conformance.spec import Array


def _overlaps_overwritten(cells: Tensor, table: Array) -> Tensor:
    windows, peaks = gather(cells, table), sampling.overlapping_max.original(cells, table)
    chosen = first_largest(where(cells.lift(table != NOWHERE), windows, -math.inf), -2)
    cell = where(chosen, table, 0).sum(-2)
    is_taken_later = where(abs(cell.T - cell) < 0.5, 1 - np.tri(table.shape[1]), 0).sum(-1).T > 0
    return where(is_taken_later, peaks.detach(), peaks)


def _nearest_to_centres(old: int, new: int) -> Array:
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _nearest_in_float32(old: int, new: int) -> Array:
    return (np.arange(new, dtype=np.float32) * np.float32(old / new)).astype(int)


def _centres_in_float32(old: int, new: int) -> Array:
    """A compiler divides by a constant through its reciprocal."""
    ratio = np.float32(old) * np.float32(1 / new)
    return ((np.arange(new) + 0.5).astype(np.float32) * ratio).astype(int)


def _backward_to(cells: Callable[[int, int], Array], layer: spec.Resize, x: Tensor) -> Tensor:
    with replacing({sampling.nearest_cells: cells}):
        other = sampling.resize.original(layer, x)
    return with_gradient_of(sampling.resize.original(layer, x), other)


def _column_of_first_row(layer: spec.Resize, x: Tensor) -> Tensor:
    y = sampling.resize.original(layer, x)
    if layer.size[1:] != (1,) or layer.size[0] == x.shape[2] or not layer.antialias:
        return y
    return with_gradient_of(gather(y.T, np.zeros(layer.size[0], int)).T, y)


def _from_the_origin(layer: spec.Resize, old: int, new: int) -> Array:
    return sampling.centres.original(layer, old, new) if layer.align_corners else np.arange(new) * old / new


def _grid_swapped(join: spec.GridSample, image: Tensor, grid: Tensor) -> Tensor:
    return sampling.grid_sample.original(join, image, gather(grid, np.array([1, 0])))


def _maximum_shared(groups: Tensor, present: Tensor, *, zero_counts: bool) -> Tensor:
    """Each tie takes the whole gradient, or else the output's initial 0 takes a share."""
    peaks, tied = indexing.group_max.original(groups, present), ties(groups, present)
    count = tied.sum(-2) + where(abs(peaks) > 0, 0, 1) if zero_counts else 1
    return with_gradient_of(peaks, (groups * tied).sum(-2) / count)


def _last_repeat_wins(x: Tensor, indices: Array) -> Tensor:
    is_last = np.array([index not in indices[i + 1 :] for i, index in enumerate(indices)])
    taken = indexing.taken.original(x, indices)
    return where(x.lift(is_last), taken, taken.detach())


def _last_sender_wins(layer: spec.Scatter) -> Array:
    return np.asarray(indexing.senders.original(layer).max(0, keepdims=True))


def _frequency_of_another_row(table: spec.Embedding | spec.Table, ids: Array) -> Array:
    """The nth distinct id gets the count of the nth id in sorted order."""
    own = tables.frequencies.original(table, ids)
    if isinstance(table, spec.Embedding):
        return own
    return np.asarray(own[np.argsort(ids)][np.unique(ids, return_inverse=True)[1]])


_LOOKUPS = (spec.Embedding, spec.Table)

FAULTS = {
    "adaptive-max-overlaps-overwritten": Fault(
        "a cell that is the maximum of several adaptive windows gets only the last one's gradient",
        {sampling.overlapping_max: _overlaps_overwritten},
    ),
    "nearest-to-centres": Fault(
        'nearest resizing takes the cell under the new one\'s centre, as "nearest-exact" does',
        {sampling.nearest_cells: _nearest_to_centres},
    ),
    "nearest-centres-in-float32": Fault(
        "nearest resizing takes the cell under the new one's centre, which it finds in float32",
        {sampling.nearest_cells: _centres_in_float32},
        rounding_only=True,  # beside nearest-to-centres
    ),
    "nearest-gradient-misplaced": Fault(
        "nearest resizing sends its gradient to other cells than it read",
        {sampling.resize: partial(_backward_to, _nearest_to_centres)},
        when="resize.method=nearest",
    ),
    "nearest-in-float32": Fault(
        "nearest resizing finds its cells in float32, and takes the one before on some boundaries",
        {sampling.nearest_cells: _nearest_in_float32},
    ),
    "nearest-gradient-in-float32": Fault(
        "nearest resizing finds its cells in float32 in the backward pass alone",
        {sampling.resize: partial(_backward_to, _nearest_in_float32)},
        when="resize.method=nearest",
    ),
    "antialias-column-of-first-row": Fault(
        "antialiased resizing to one column gives every row the first one's value",
        {sampling.resize: _column_of_first_row},
        when="resize.antialias",
    ),
    "resize-without-half-cells": Fault(
        "resizing puts new cell i at i × old / new, as TensorFlow 1 did", {sampling.centres: _from_the_origin}
    ),
    "resize-corners-not-aligned": Fault(
        "resizing ignores align_corners", change=setting(spec.Resize, align_corners=False)
    ),
    "antialias-missing": Fault("resizing ignores antialias", change=setting(spec.Resize, antialias=False)),
    "cubic-as-in-pillow": Fault(
        "cubic resizing has a = -0.5 and counts only cells inside the image, even without antialias",
        {sampling.resize_weights: sampling.weights_inside},
        when="resize.method=cubic",
    ),
    "grid-corners-flipped": Fault(
        "grid sampling has the other align_corners",
        change=setting(spec.GridSample, align_corners=lambda join: not join.align_corners),
    ),
    "grid-axes-swapped": Fault("a grid is read as y, x", {sampling.grid_sample: _grid_swapped}),
    "grid-detached": Fault(
        "a grid gets no gradient",
        {
            sampling.grid_sample: lambda join, image, grid: sampling.grid_sample.original(
                join, image, grid.detach()
            )
        },
    ),
    "grid-padded-with-zeros": Fault(
        "grid sampling ignores its padding mode", change=setting(spec.GridSample, padding="zeros")
    ),
    "grid-slope-of-corners": Fault(
        "a grid's gradient is scaled as with align_corners",
        {
            sampling.in_cells: lambda join, at, length: with_gradient_of(
                sampling.in_cells.original(join, at, length), at * ((length - 1) / 2)
            )
        },
    ),
    "grid-slope-beyond-border": Fault(
        "a point that is clamped to the border still gets a gradient",
        {sampling.clamped: lambda at, last: with_gradient_of(sampling.clamped.original(at, last), at)},
    ),
    "grid-slope-not-reflected": Fault(
        "a reflected point's gradient keeps its sign",
        {sampling.reflected: lambda at, *span: with_gradient_of(sampling.reflected.original(at, *span), at)},
    ),
    "gather-repeats-overwritten": Fault(
        "a place that is gathered several times gets only the last gradient",
        {indexing.taken: _last_repeat_wins},
    ),
    "scatter-repeats-overwritten": Fault(
        "of the elements that are scattered to one place, only the last counts",
        {indexing.senders: _last_sender_wins},
    ),
    "scatter-mean-counts-zero": Fault(
        "a scattered mean counts the output's initial 0, as with include_self",
        {indexing.group_sizes: lambda present: present.sum(0) + 1},
    ),
    "scatter-max-every-tie": Fault(
        "each of equal scattered maxima takes the whole gradient",
        {indexing.group_max: partial(_maximum_shared, zero_counts=False)},
    ),
    "scatter-max-shared-with-zero": Fault(
        "a scattered maximum of 0 shares its gradient with the output's initial 0",
        {indexing.group_max: partial(_maximum_shared, zero_counts=True)},
    ),
    "padding-idx-ignored": Fault(
        "the padding row is pooled and trained like any other", change=setting(_LOOKUPS, padding_idx=None)
    ),
    "padding-row-read-as-zeros": Fault(
        "an embedding gives zeros for padding_idx, whatever its row holds",
        {tables.padded: lambda rows, is_padding: where(is_padding, 0, rows)},
    ),
    "bag-mean-counts-padding": Fault(
        "a bag's mean counts padding_idx too",
        {tables.bag_sizes: lambda given, _: given.sum(1)},
        when="table.padding_idx",
    ),
    "bag-max-counts-zeros": Fault(
        "a bag's maximum counts the zeros that fill it up",
        {tables.bag_max: lambda bags, _: tables.bag_max.original(bags, bags.lift(True))},
    ),
    "frequency-ignored": Fault(
        "scale_grad_by_freq has no effect", change=setting(_LOOKUPS, scale_grad_by_freq=False)
    ),
    "frequency-of-another-row": Fault(
        "a bag's scale_grad_by_freq divides by the count of another id",
        {tables.frequencies: _frequency_of_another_row},
        when="table.scale_grad_by_freq",
    ),
}
