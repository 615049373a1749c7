"""What every layer and every join can say about itself."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from conformance.errors import InputError
from conformance.spec.base import Shape, Size, Spec

PerAxis = Annotated[tuple[Size, ...], Meta(min_length=1, max_length=3)]  # of the spatial ones


class BaseLayer(Spec, frozen=True):
    def param_shapes(self) -> dict[str, Shape]:
        """The layer's own parameters by full name, without those of layers inside it."""
        return {}

    def buffer_shapes(self) -> dict[str, Shape]:
        return {}

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def _expect(self, shape: Shape, axis: int, size: int, ndim: int | None = None) -> None:
        if len(shape) < 2 or shape[axis] != size or ndim not in (None, len(shape)):
            raise InputError(f"{self!r} cannot take an input of shape {shape}")


def weight_and_bias(name: str, weight: Shape, bias: int | None) -> dict[str, Shape]:
    return {f"{name}.weight": weight} | ({f"{name}.bias": (bias,)} if bias else {})


class BaseJoin(Spec, frozen=True):
    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        raise NotImplementedError

    def _refusal(self, shapes: Sequence[Shape], wanted: str) -> InputError:
        return InputError(f"{self!r} takes {wanted}; its branches give {', '.join(map(str, shapes))}")


def inner_axis(part: Spec, axis: int, shape: Shape) -> int:
    """Counted from 0. The first axis is out of reach, so that a batch can be split anywhere."""
    if not 0 < abs(axis) < len(shape):
        raise InputError(f"{part!r} needs an axis of {shape} other than the first, which holds the examples")
    return axis % len(shape)
