"""Convolution, pooling and resizing, on images that have their channels first."""

from collections.abc import Iterator
from typing import Literal

from conformance.spec.base import Count, Shape, Size
from conformance.spec.layers.base import BaseLayer, PerAxis, weight_and_bias
from conformance.spec.windows import Windows, same_padding


class Conv(BaseLayer, frozen=True):
    """Convolves one axis per entry of `kernel`. "same" pads as TensorFlow does, any odd cell last."""

    name: str
    inputs: Size
    outputs: Size
    kernel: PerAxis
    stride: Size = 1
    padding: Count | Literal["same"] = 0
    dilation: Size = 1
    groups: Size = 1
    bias: bool = True

    def _problems(self) -> Iterator[str]:
        if self.inputs % self.groups or self.outputs % self.groups:
            yield f"{self.groups} groups do not divide {self.inputs} inputs and {self.outputs} outputs"

    def param_shapes(self) -> dict[str, Shape]:
        weight = (self.outputs, self.inputs // self.groups, *self.kernel)
        return weight_and_bias(self.name, weight, self.bias * self.outputs)

    def windows(self, size: Shape) -> Windows:
        if self.padding == "same":
            padding = same_padding(size, self.kernel, self.stride, self.dilation)
        else:
            padding = ((self.padding, self.padding),) * len(size)
        return Windows(size, self.kernel, self.stride, padding, self.dilation)

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 1, self.inputs, ndim=2 + len(self.kernel))
        return (shape[0], self.outputs, *self.windows(shape[2:]).counts)


class ConvTranspose(BaseLayer, frozen=True):
    """A transposed convolution. Its weight is (inputs, outputs, *kernel); `padding` crops the output."""

    name: str
    inputs: Size
    outputs: Size
    kernel: PerAxis
    stride: Size = 1
    padding: Count = 0

    def param_shapes(self) -> dict[str, Shape]:
        return weight_and_bias(self.name, (self.inputs, self.outputs, *self.kernel), self.outputs)

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 1, self.inputs, ndim=2 + len(self.kernel))
        spans = ((n - 1) * self.stride + k for n, k in zip(shape[2:], self.kernel, strict=True))
        return (shape[0], self.outputs, *(span - 2 * self.padding for span in spans))


class _Pool(BaseLayer, frozen=True):
    kernel: PerAxis
    stride: Size
    padding: Count = 0
    ceil_mode: bool = False

    def _problems(self) -> Iterator[str]:
        if 2 * self.padding > min(self.kernel):
            yield f"padding {self.padding} is more than half of the kernel {self.kernel}"

    def windows(self, size: Shape) -> Windows:
        padding = ((self.padding, self.padding),) * len(size)
        return Windows(size, self.kernel, self.stride, padding, ceil_mode=self.ceil_mode)

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 0, shape[0], ndim=2 + len(self.kernel))
        return (*shape[:2], *self.windows(shape[2:]).counts)


class MaxPool(_Pool, frozen=True):
    """The maximum of each window. The first of several equal maxima takes the gradient."""


class AvgPool(_Pool, frozen=True):
    """The mean of each window. Even with `count_padding`, what ceil mode adds beyond it does not count."""

    count_padding: bool = True


class _ToSize(BaseLayer, frozen=True):
    size: PerAxis

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 0, shape[0], ndim=2 + len(self.size))
        return (*shape[:2], *self.size)


class AdaptiveAvgPool(_ToSize, frozen=True):
    """Averages down to `size`, over windows that overlap where they cannot tile the input."""


class AdaptiveMaxPool(_ToSize, frozen=True):
    """The maximum of each of `AdaptiveAvgPool`'s windows. The first of equal maxima takes the gradient."""


class Resize(_ToSize, frozen=True):
    """Interpolates to `size`. The images' outer edges meet, or with `align_corners` their corner cells.

    "nearest" takes cell `floor(i * old / new)`. "cubic" has a = -0.75, and repeats the cells at the edge.
    With `antialias` the kernel widens as the image shrinks, only cells inside count, and a = -0.5.
    """

    method: Literal["nearest", "linear", "cubic"] = "linear"
    align_corners: bool = False
    antialias: bool = False

    def _problems(self) -> Iterator[str]:
        if (self.method == "nearest") + self.align_corners + self.antialias > 1:
            yield 'no two of "nearest", align_corners and antialias have an agreed meaning together'
