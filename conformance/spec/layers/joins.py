"""How the outputs of branches become one."""

from collections.abc import Iterator, Sequence
from typing import Literal

from conformance.spec.base import Positive, Shape, Size
from conformance.spec.layers.base import BaseJoin, inner_axis


class _Elementwise(BaseJoin, frozen=True):
    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        lengths = [set(axis) for axis in zip(*shapes, strict=False)]
        if len(set(map(len, shapes))) > 1 or any(len(axis - {1}) > 1 for axis in lengths):
            raise self._refusal(shapes, "equal shapes, but for axes of length 1")
        return tuple(map(max, lengths))


class Add(_Elementwise, frozen=True):
    """The sum. An axis of length 1 is repeated to fit."""


class Multiply(_Elementwise, frozen=True):
    """The product, element by element. An axis of length 1 is repeated to fit."""


class Concat(BaseJoin, frozen=True):
    """One after the other along an axis."""

    axis: int = -1

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        axis = inner_axis(self, self.axis, shapes[0])
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise self._refusal(shapes, "shapes that differ in that axis alone")
        return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


class Attend(BaseJoin, frozen=True):
    """Attention of queries, keys and values, each (batch, length, heads, size), to (batch, length, width).

    With fewer heads of keys and values, each serves a run of neighbouring heads of queries.
    """

    causal: bool = False
    window: Size | None = None  # a query sees the keys that are fewer than this many positions away
    soft_cap: Positive | None = None  # of the scaled scores, as in `SoftCap`
    packed: bool = False  # a query sees the keys that have its number in the batch's `documents`
    padded: bool = False  # a query sees the keys where the batch's `mask` is true

    def _problems(self) -> Iterator[str]:
        if self.padded and (self.window or self.packed):
            yield "with padding and a window or documents, a query might see no key"

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        if len(shapes) != 3 or any(len(shape) != 4 for shape in shapes):
            raise self._refusal(shapes, "queries, keys and values, each (batch, length, heads, size)")
        (examples, length, heads, size), keys, values = shapes
        if keys != values or (keys[1], keys[3]) != (length, size) or heads % keys[2]:
            raise self._refusal(
                shapes, "one length and size, and heads of keys and values that divide the queries'"
            )
        return examples, length, heads * size


class GridSample(BaseJoin, frozen=True):
    """Reads images (batch, channels, height, width) bilinearly, at a grid (batch, rows, columns, 2) of x, y.

    -1 and 1 are the image's outer edges, or with `align_corners` the centres of its corner cells.
    """

    padding: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        if [len(shape) for shape in shapes] != [4, 4] or shapes[1][-1] != 2 or min(shapes[0][2:]) < 2:
            raise self._refusal(shapes, "images of 2 × 2 cells or more, and a grid (batch, rows, columns, 2)")
        return (*shapes[0][:2], *shapes[1][1:3])
