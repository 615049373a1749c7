"""Convolution and pooling. Both read windows out of the flattened image, through a table of indices."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.oracle.formula import formula
from conformance.oracle.ops import (
    NOWHERE,
    add_bias,
    as_copies,
    first_largest,
    gather,
    or_close_second,
    product,
    rounded,
    rounded_gradient,
    scatter,
    where,
)
from conformance.oracle.scope import Scope, per_channel
from conformance.oracle.tensor import Tensor
from conformance.spec import AdaptiveAvgPool, Array, AvgPool, Conv, ConvTranspose, MaxPool
from conformance.spec.base import Shape
from conformance.spec.windows import Windows

# Winograd's F(4 × 4) rounds as much as a sum of so many more terms. FFT rounds no more than the plain sum.
_WINOGRAD_TERMS = 2048


@formula
def cells(windows: Windows) -> list[Array]:
    """Per axis, the coordinate of each (cell, window). Those in the padding lie outside the image."""
    return [
        np.arange(kernel)[:, None] * windows.dilation + np.arange(count) * windows.stride - before
        for kernel, count, (before, _) in zip(windows.kernel, windows.counts, windows.padding, strict=True)
    ]


def index_table(coordinates: Sequence[Array], size: Shape) -> Array:
    """The flat index of each (cell, window), over all axes together."""
    table = np.zeros((1, 1), int)
    for along, length in zip(coordinates, size, strict=True):
        outer, inner = table[:, None, :, None], along[None, :, None, :]
        inside = (outer != NOWHERE) & (inner >= 0) & (inner < length)
        table = np.where(inside, outer * length + inner, NOWHERE).reshape(len(table) * len(along), -1)
    return table


def _read(x: Tensor, table: Array) -> Tensor:
    """(batch, channel, cell, window)"""
    return gather(x.reshape(*x.shape[:2], -1), table)


@formula
def kernel(weight: Tensor) -> Tensor:
    """(channel, channel × cell). Frameworks correlate: they do not flip the kernel."""
    return weight.reshape(weight.shape[0], -1)


def conv(layer: Conv, x: Tensor, scope: Scope) -> Tensor:
    batch, _, *size = x.shape
    table = index_table(cells(layer.windows(tuple(size))), tuple(size))
    weight = kernel(scope.param(layer.name))
    # The rounding is marked here, not by `product`, since a cell rounds once for all its windows.
    more = _transform_terms(layer) if layer.dilation == 1 else 0
    x = rounded(x, 0, weight.size // layer.inputs + more)
    weight = rounded(weight, 0, batch * table.shape[1] + more)
    patches = _read(x, table).reshape(batch, layer.groups, weight.shape[1], -1)
    y = weight.reshape(layer.groups, -1, weight.shape[1]) @ patches
    y = y.reshape(batch, layer.outputs, *layer.windows(tuple(size)).counts)
    if layer.bias:
        y = add_bias(y, per_channel(scope.param(layer.name, "bias"), y))
    return rounded(y, weight.shape[1] + more)


def conv_transpose(layer: ConvTranspose, x: Tensor, scope: Scope) -> Tensor:
    batch, channels, *size = layer.output_shape(x.shape)
    windows = Windows(tuple(size), layer.kernel, layer.stride, ((layer.padding,) * 2,) * len(size))
    table = index_table(cells(windows), tuple(size))
    weight, more = kernel(scope.param(layer.name)), _transform_terms(layer)
    if more:
        x, weight = rounded(x, 0, more), rounded(weight, 0, more)
    patches = product(weight.T, x.reshape(*x.shape[:2], -1))
    y = scatter(patches.reshape(batch, channels, *table.shape), table, math.prod(size))
    y = y.reshape(batch, channels, *size)
    return rounded(add_transposed_bias(y, scope.param(layer.name, "bias")), len(table) + more)


@formula
def add_transposed_bias(y: Tensor, bias: Tensor) -> Tensor:
    return add_bias(y, per_channel(bias, y))


def _transform_terms(layer: Conv | ConvTranspose) -> int:
    return _WINOGRAD_TERMS if layer.stride == 1 and layer.kernel in ((3, 3), (5, 5)) else 0


def max_pool(layer: MaxPool, x: Tensor) -> Tensor:
    table = index_table(cells(layer.windows(x.shape[2:])), x.shape[2:])
    # Overlapping windows add their gradients up, which rounds; the maximum itself is exact.
    maxima = window_max(_read(rounded_gradient(x, 0), table), x.lift(table != NOWHERE))
    return as_copies(maxima).reshape(*layer.output_shape(x.shape))


@formula
def window_max(windows: Tensor, inside: Tensor) -> Tensor:
    maxima = where(first_largest(where(inside, windows, -math.inf), -2), windows, 0).sum(-2)
    return or_close_second(maxima, windows, inside)


@formula
def avg_pool(layer: AvgPool, x: Tensor) -> Tensor:
    windows = layer.windows(x.shape[2:])
    table = index_table(cells(windows), windows.size)
    return window_mean(x, table, window_sizes(layer, windows)).reshape(*layer.output_shape(x.shape))


@formula
def window_sizes(layer: AvgPool, windows: Windows) -> Array:
    margin = layer.padding if layer.count_padding else 0
    coordinates = [along + margin for along in cells(windows)]
    return _count(index_table(coordinates, tuple(n + 2 * margin for n in windows.size)))


def adaptive_avg_pool(layer: AdaptiveAvgPool, x: Tensor) -> Tensor:
    coordinates = []
    for length, count in zip(x.shape[2:], layer.size, strict=True):
        starts, ends = adaptive_bounds(length, count)
        along = starts + np.arange((ends - starts).max())[:, None]
        coordinates.append(np.where(along < ends, along, NOWHERE))
    table = index_table(coordinates, x.shape[2:])
    return window_mean(x, table, _count(table)).reshape(*layer.output_shape(x.shape))


@formula
def adaptive_bounds(length: int, count: int) -> tuple[Array, Array]:
    edges = np.arange(count + 1) * length
    return edges[:-1] // count, -(-edges[1:] // count)  # rounded down, rounded up


@formula
def window_mean(x: Tensor, table: Array, sizes: Array) -> Tensor:
    return rounded(_read(x, table).sum(-2) / sizes, len(table))


def _count(table: Array) -> Array:
    return np.asarray((table != NOWHERE).sum(axis=0))
