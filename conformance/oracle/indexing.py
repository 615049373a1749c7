"""Gathering and scattering along an axis, with indices that repeat."""

import math

import numpy as np

from conformance.oracle.formula import formula
from conformance.oracle.ops import (
    NOWHERE,
    as_copies,
    gather,
    largest,
    or_close_second,
    rounded,
    rounded_gradient,
    ties,
    where,
)
from conformance.oracle.tensor import Tensor
from conformance.spec import Array, Gather, Scatter


def gathered(layer: Gather, x: Tensor) -> Tensor:
    indices = np.array(layer.indices)
    x = rounded_gradient(x, int(np.bincount(indices).max()))
    return as_copies(taken(x.swap(layer.axis, -1), indices).swap(layer.axis, -1))


@formula
def taken(x: Tensor, indices: Array) -> Tensor:
    return gather(x, indices)


def scattered(layer: Scatter, x: Tensor) -> Tensor:
    table, x = senders(layer), rounded_gradient(x, 0).swap(layer.axis, -1)
    groups, present = gather(x, table), table != NOWHERE
    if layer.reduce == "max":
        y = group_max(groups, x.lift(present))
    else:
        y = rounded(
            running_sum(groups, present.sum(0)) / (group_sizes(present) if layer.reduce == "mean" else 1),
            len(table),
        )
    return y.reshape(*x.shape[:-1], layer.size).swap(layer.axis, -1)


def running_sum(groups: Tensor, counts: Array) -> Tensor:
    total = groups.sum(-2)
    value = total.arithmetic.added_one_by_one(total.value[..., 0, :], groups.value, counts)
    return total.derive(value[..., None, :], (total, lambda g: g))


@formula
def senders(layer: Scatter) -> Array:
    """(sender, place): a column lists the elements that go to its place."""
    counts = np.bincount(layer.indices, minlength=layer.size)
    table = np.full((layer.size, counts.max()), NOWHERE)
    table[np.arange(counts.max()) < counts[:, None]] = np.argsort(layer.indices, kind="stable")
    return table.T


@formula
def group_sizes(present: Array) -> Array:
    return np.asarray(np.maximum(present.sum(0), 1))


@formula
def group_max(groups: Tensor, present: Tensor) -> Tensor:
    """Of (..., sender, place), with zeros where nothing is present."""
    tied = ties(groups, present)
    shares = tied / tied.sum(-2)
    peaks = largest(where(tied > 0, groups, -math.inf), -2)
    return or_close_second(groups.derive(peaks.value, (groups, lambda g: g * shares.value)), groups, present)
