"""Cutting and reducing the axes of a tensor, and joining several tensors."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from conformance.oracle.formula import formula
from conformance.oracle.ops import concat, exp, gather, largest, log, mean, rounded, uncancelled
from conformance.oracle.tensor import Tensor
from conformance.spec import Concat, Mean, Slice, Sum


def sliced(layer: Slice, x: Tensor) -> Tensor:
    return gather(x.swap(layer.axis, -1), np.arange(layer.start, layer.stop)).swap(layer.axis, -1)


@formula
def averaged(layer: Mean, x: Tensor) -> Tensor:
    return mean(x, layer.axis).reshape(*layer.output_shape(x.shape))


def summed(layer: Sum, x: Tensor) -> Tensor:
    return rounded(x.sum(layer.axis), x.shape[layer.axis]).reshape(*layer.output_shape(x.shape))


def log_sum_exp(x: Tensor) -> Tensor:
    peak, terms = largest(x, -1), x.shape[-1]
    total = rounded(peak + log(uncancelled(exp(x - peak).sum(-1), terms)))
    # Frameworks take the derivative, exp(x − total), from the rounded total.
    slope = x.xp.exp(x.value - total.value)
    return x.derive(total.value, (x, lambda g: x.arithmetic.rounded(g * slope, 0)))


def added(parts: Sequence[Tensor]) -> Tensor:
    return _elementwise(operator.add, parts)


@formula
def multiplied(parts: Sequence[Tensor]) -> Tensor:
    return _elementwise(operator.mul, parts)


@formula
def concatenated(join: Concat, parts: Sequence[Tensor]) -> Tensor:
    return concat(parts, join.axis)


def _elementwise(operation: Callable[[Tensor, Tensor], Tensor], parts: Sequence[Tensor]) -> Tensor:
    """The gradient of a part that is repeated to fit is a sum."""
    size = int(np.prod(np.broadcast_shapes(*(x.shape for x in parts))))
    operands = [x if x.size == size else rounded(x, 0, size // x.size) for x in parts]
    return reduce(lambda a, b: rounded(operation(a, b)), operands)
