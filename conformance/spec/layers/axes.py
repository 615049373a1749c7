"""Layers that rearrange, cut, index or reduce the axes of each example."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta

from conformance.errors import InputError
from conformance.spec.base import Count, Shape, Size
from conformance.spec.layers.base import BaseLayer, inner_axis


class Flatten(BaseLayer, frozen=True):
    """Joins all axes but the first."""

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], math.prod(shape[1:]))


class Reshape(BaseLayer, frozen=True):
    """Gives the axes from `axis` on this shape, in which one length may be -1."""

    shape: Annotated[tuple[Annotated[int, Meta(ge=-1)], ...], Meta(min_length=1)]
    axis: int = 1

    def _problems(self) -> Iterator[str]:
        if 0 in self.shape or self.shape.count(-1) > 1:
            yield f"the lengths in {self.shape} have to be positive, but for one -1"

    def output_shape(self, shape: Shape) -> Shape:
        axis = inner_axis(self, self.axis, shape)
        size = math.prod(shape[axis:])
        lengths = [size // -math.prod(self.shape) if n == -1 else n for n in self.shape]
        if math.prod(lengths) != size:
            raise InputError(f"{self!r} cannot take an input of shape {shape}")
        return (*shape[:axis], *lengths)


class Transpose(BaseLayer, frozen=True):
    """Exchanges two axes."""

    first: int
    second: int

    def output_shape(self, shape: Shape) -> Shape:
        i, j = (inner_axis(self, axis, shape) for axis in (self.first, self.second))
        return tuple(shape[{i: j, j: i}.get(axis, axis)] for axis in range(len(shape)))


class Slice(BaseLayer, frozen=True):
    """Keeps `start:stop` of an axis."""

    start: Count
    stop: Size
    axis: int = -1

    def output_shape(self, shape: Shape) -> Shape:
        axis = inner_axis(self, self.axis, shape)
        if self.stop > shape[axis]:
            raise InputError(f"{self!r} reaches past the end of an input of shape {shape}")
        return (*shape[:axis], self.stop - self.start, *shape[axis + 1 :])


class Gather(BaseLayer, frozen=True):
    """Takes these places of an axis, each as often as it is named."""

    indices: Annotated[tuple[Count, ...], Meta(min_length=1)]
    axis: int = 1

    def output_shape(self, shape: Shape) -> Shape:
        axis = inner_axis(self, self.axis, shape)
        if max(self.indices) >= shape[axis]:
            raise InputError(f"{self!r} reaches past the end of an input of shape {shape}")
        return (*shape[:axis], len(self.indices), *shape[axis + 1 :])


class Scatter(BaseLayer, frozen=True):
    """Sends each place of an axis to its index among `size` new ones, and reduces what meets there.

    A place that gets nothing is 0. Equal maxima share the gradient.
    """

    indices: Annotated[tuple[Count, ...], Meta(min_length=1)]
    size: Size
    reduce: Literal["sum", "mean", "max"] = "sum"
    axis: int = 1

    def _problems(self) -> Iterator[str]:
        if max(self.indices) >= self.size:
            yield f"index {max(self.indices)} is past the end of {self.size} places"

    def output_shape(self, shape: Shape) -> Shape:
        axis = inner_axis(self, self.axis, shape)
        self._expect(shape, axis, len(self.indices))
        return (*shape[:axis], self.size, *shape[axis + 1 :])


class _Reduction(BaseLayer, frozen=True):
    axis: int

    def output_shape(self, shape: Shape) -> Shape:
        axis = inner_axis(self, self.axis, shape)
        return (*shape[:axis], *shape[axis + 1 :])


class Mean(_Reduction, frozen=True):
    """The mean over an axis, which goes."""


class Sum(_Reduction, frozen=True):
    """The sum over an axis, which goes."""
