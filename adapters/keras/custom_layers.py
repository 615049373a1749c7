"""The layers that Keras leaves to its users."""

import keras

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
        return x + self.layer(keras.ops.arange(x.shape[1]))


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
