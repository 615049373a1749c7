"""Reverse-mode differentiation on the array API standard. Each derivative stands beside its operation.

A tensor hides its value's first axis, so that one pass through a formula runs a whole ensemble.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from conformance.oracle.arithmetic import Arithmetic, Value, to_numpy
from conformance.spec import Array
from conformance.spec.base import Shape

Pullback = Callable[[Value], Value]  # from the result's gradient to one argument's

_serial = itertools.count()


class Tensor:
    __slots__ = ("arithmetic", "parents", "serial", "tracked", "value")

    def __init__(self, value: Value, arithmetic: Arithmetic, *, tracked: bool = False) -> None:
        self.value = value
        self.arithmetic = arithmetic
        self.tracked = tracked
        self.parents: tuple[tuple[Tensor, Pullback], ...] = ()
        self.serial = next(_serial)

    @property
    def xp(self) -> Any:
        return self.arithmetic.xp

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> Array:
        return to_numpy(self.value)[0, ...]

    def lift(self, other: Tensor | Array | float) -> Tensor:
        return other if isinstance(other, Tensor) else constant(other, self.arithmetic)

    def detach(self) -> Tensor:
        return Tensor(self.value, self.arithmetic)

    def derive(self, value: Value, *parents: tuple[Tensor, Pullback]) -> Tensor:
        result = Tensor(value, self.arithmetic)
        for parent in parents:
            if parent[0].tracked:
                result.parents += (parent,)
                result.tracked = True
        return result

    def compute(self, value: Value, *parents: tuple[Tensor, Pullback]) -> Tensor:
        """Like `derive`, for an operation that has to round."""
        return self.derive(self.arithmetic.intermediate(value), *parents)

    def _beside(self, other: Operand) -> tuple[Tensor, Tensor]:
        """`aligned` for two, which is a good part of what a small case costs."""
        other = other if isinstance(other, Tensor) else constant(other, self.arithmetic)
        more = self.value.ndim - other.value.ndim
        return (self, other._widened(more)) if more >= 0 else (self._widened(-more), other)

    def _widened(self, axes: int) -> Tensor:
        """With so many new axes of length 1 in front."""
        if not axes:
            return self
        if self.tracked:
            return self.reshape(*(1,) * axes, *self.shape)
        return Tensor(self.value[(slice(None),) + (None,) * axes + (...,)], self.arithmetic)

    def __add__(self, other: Operand) -> Tensor:
        a, b = self._beside(other)
        return self.compute(a.value + b.value, (a, lambda g: g), (b, lambda g: g))

    def __sub__(self, other: Operand) -> Tensor:
        a, b = self._beside(other)
        return self.compute(a.value - b.value, (a, lambda g: g), (b, lambda g: -g))

    def __mul__(self, other: Operand) -> Tensor:
        a, b = self._beside(other)
        return self.compute(a.value * b.value, (a, lambda g: g * b.value), (b, lambda g: g * a.value))

    def __truediv__(self, other: Operand) -> Tensor:
        a, b = self._beside(other)
        y = a.value / b.value
        return self.compute(y, (a, lambda g: g / b.value), (b, lambda g: -g * y / b.value))

    def __pow__(self, exponent: Operand) -> Tensor:
        """No gradient flows to the exponent."""
        a, b = self._beside(exponent)
        return self.compute(a.value**b.value, (a, lambda g: g * b.value * a.value ** (b.value - 1)))

    def __matmul__(self, other: Tensor) -> Tensor:
        (a, b), matmul = aligned(self, other), self.arithmetic.matmul
        pullbacks = (a, lambda g: matmul(g, _flip(b))), (b, lambda g: matmul(_flip(a), g))
        return self.compute(matmul(a.value, b.value), *pullbacks)

    def __neg__(self) -> Tensor:
        return self.derive(-self.value, (self, lambda g: -g))

    def __abs__(self) -> Tensor:
        return self.derive(self.xp.abs(self.value), (self, lambda g: g * self.xp.sign(self.value)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Tensor:
        return self.lift(other) - self

    def __rtruediv__(self, other: float) -> Tensor:
        return self.lift(other) / self

    def __rpow__(self, other: float) -> Tensor:
        return self.lift(other) ** self

    def __gt__(self, other: Tensor | float) -> Tensor:
        a, b = self._beside(other)
        return self.derive(a.value > b.value)

    def __lt__(self, other: Tensor | float) -> Tensor:
        return self.lift(other) > self

    def reshape(self, *shape: int) -> Tensor:
        def to(value: Value, shape: Shape) -> Value:
            return self.xp.reshape(value, (value.shape[0], *shape))

        return self.derive(to(self.value, shape), (self, lambda g: to(g, self.shape)))

    def swap(self, first: int, second: int) -> Tensor:
        """Exchanges two axes."""
        order = list(range(self.value.ndim))
        i, j = self.value_axis(first), self.value_axis(second)
        order[i], order[j] = j, i

        def permute(value: Value) -> Value:
            return self.xp.permute_dims(value, tuple(order))

        return self.derive(permute(self.value), (self, permute))

    @property
    def T(self) -> Tensor:
        return self.swap(-1, -2)

    def sum(self, *axes: int) -> Tensor:
        """Over the given axes, which stay with length 1. With none given, over all, to a scalar."""
        if not axes:
            return self.reshape(-1).sum(0).reshape()
        total = self.xp.sum(self.value, axis=tuple(map(self.value_axis, axes)), keepdims=True)
        return self.compute(total, (self, lambda g: self.xp.broadcast_to(g, (g.shape[0], *self.shape))))

    def value_axis(self, axis: int) -> int:
        return axis % len(self.shape) + 1


Operand = Tensor | Array | float


def constant(array: Array | float, arithmetic: Arithmetic) -> Tensor:
    return Tensor(arithmetic.value(array), arithmetic)


def variable(array: Array, arithmetic: Arithmetic) -> Tensor:
    return Tensor(arithmetic.value(array), arithmetic, tracked=True)


def aligned(first: Tensor, *others: Operand) -> list[Tensor]:
    """Gives all the same number of axes, so that broadcasting leaves the hidden one in place."""
    tensors = [first, *map(first.lift, others)]
    ndim = max(t.value.ndim for t in tensors)
    return [t._widened(ndim - t.value.ndim) for t in tensors]


def gradients(loss: Tensor, variables: dict[str, Tensor]) -> dict[str, Tensor]:
    """The gradient of a scalar for each variable that it depends on."""
    found = {loss: loss.xp.ones_like(loss.value)}
    for tensor in sorted(_ancestors(loss), key=lambda t: -t.serial):
        if not tensor.parents:
            continue
        gradient = found.pop(tensor)
        for parent, pullback in tensor.parents:
            part = _unbroadcast(pullback(gradient), parent)
            found[parent] = found[parent] + part if parent in found else part
    return {name: Tensor(found[v], loss.arithmetic) for name, v in variables.items() if v in found}


def _ancestors(tensor: Tensor) -> set[Tensor]:
    seen, waiting = {tensor}, [tensor]
    while waiting:
        new = {parent for parent, _ in waiting.pop().parents} - seen
        seen |= new
        waiting += new
    return seen


def _unbroadcast(gradient: Value, tensor: Tensor) -> Value:
    if gradient.shape[1:] == tensor.value.shape[1:]:
        return gradient
    axes = tuple(i for i, n in enumerate(tensor.shape, start=1) if n != gradient.shape[i])
    return tensor.xp.sum(gradient, axis=axes, keepdims=True)


def _flip(tensor: Tensor) -> Value:
    return tensor.xp.matrix_transpose(tensor.value)
