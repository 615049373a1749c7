"""The layers that Keras leaves to its users."""

import keras
from keras import ops

from .variables import Tensor

Shape = tuple[int | None, ...]


class _SameShape(keras.Layer):  # type: ignore[misc]
    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape


class _Wrapper(_SameShape):
    def __init__(self, layer: keras.Layer) -> None:
        super().__init__()
        self.layer = layer


class Bias(_SameShape):
    """For a head that is tied to an embedding."""

    def build(self, shape: Shape) -> None:
        self.bias = self.add_weight(shape[-1:], "zeros")

    def call(self, x: Tensor) -> Tensor:
        return x + self.bias


class Positions(_Wrapper):
    def build(self, shape: Shape) -> None:
        self.layer.build(shape[:-1])

    def call(self, x: Tensor) -> Tensor:
        return x + self.layer(ops.arange(x.shape[1]))


class Learned(keras.Layer):  # type: ignore[misc]
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = self.add_weight(shape, "zeros")

    def call(self, x: Tensor) -> Tensor:
        return ops.broadcast_to(self.weight, (ops.shape(x)[0], *self.weight.shape))

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *self.weight.shape)


class WithMask(_Wrapper):
    """A Dropout's output, and its mask."""

    def call(self, x: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        # A zero would not show whether it was kept, so a one stands in for it, with the same gradient.
        is_zero = ops.cast(ops.equal(x, 0), x.dtype)
        y = self.layer(x + is_zero, training=training)
        return y - ops.stop_gradient(y) * is_zero, ops.not_equal(y, 0)

    def compute_output_spec(self, x: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        return keras.KerasTensor(x.shape, self.compute_dtype), keras.KerasTensor(x.shape, "bool")


class Unused(_Wrapper):
    """Gives the model a layer that is never called."""

    def call(self, x: Tensor) -> Tensor:
        return x


class Evaluating(_Wrapper):
    """Calls BatchNorm with `training=False`. Making it untrainable would stop its gain and bias too."""

    def build(self, shape: Shape) -> None:
        self.layer.build(shape)

    def call(self, x: Tensor) -> Tensor:
        return self.layer(x, training=False)
