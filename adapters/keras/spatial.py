"""Convolutions and pooling, over channels-last images. Keras pads "same" or not at all."""

import math
from typing import Any

import keras

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import same_padding

from .variables import Tensor


def _nd(name: str, axes: tuple[int, ...]) -> Any:
    return getattr(keras.layers, name.format(f"{len(axes)}D"))


def conv(c: spec.Conv) -> keras.Layer:
    if c.stride > 1 and c.dilation > 1:
        raise Unsupported("Keras's convolutions take a stride or a dilation, not both")
    padding = "same" if c.padding == "same" else "valid"
    options = {"dilation_rate": c.dilation, "groups": c.groups, "use_bias": c.bias}
    return _nd("Conv{}", c.kernel)(
        c.outputs, c.kernel, c.stride, padding, kernel_initializer="zeros", **options
    )


def conv_transpose(c: spec.ConvTranspose) -> keras.Layer:
    if c.stride > min(c.kernel):
        raise Unsupported("Keras's transposed convolutions pad a kernel that is smaller than the stride")
    return _nd("Conv{}Transpose", c.kernel)(c.outputs, c.kernel, c.stride, kernel_initializer="zeros")


def zero_padded(c: spec.Conv | spec.AvgPool, x: Tensor) -> Tensor:
    return x if c.padding in (0, "same") else _nd("ZeroPadding{}", c.kernel)(c.padding)(x)


def cropped(c: spec.ConvTranspose, x: Tensor) -> Tensor:
    return _nd("Cropping{}", c.kernel)(c.padding)(x) if c.padding else x


def max_pool(c: spec.MaxPool, x: Tensor) -> Tensor:
    if c.padding:
        margins = [(0, 0), *[(c.padding, c.padding)] * len(c.kernel), (0, 0)]
        x = keras.ops.pad(x, margins, constant_values=-math.inf)
    return _pool("MaxPooling{}", c, x, 0)


def avg_pool(c: spec.AvgPool, x: Tensor) -> Tensor:
    if c.count_padding:
        return _pool("AveragePooling{}", c, zero_padded(c, x), 0)
    return _pool("AveragePooling{}", c, x, c.padding)


def adaptive_avg_pool(c: spec.AdaptiveAvgPool, x: Tensor) -> Tensor:
    if set(c.size) == {1}:
        return _nd("GlobalAveragePooling{}", c.size)(keepdims=True)(x)
    return _nd("AdaptiveAveragePooling{}", c.size)(c.size)(x)


def _pool(name: str, c: spec.MaxPool | spec.AvgPool, x: Tensor, margin: int) -> Tensor:
    """`margin` is the padding that is still to be added, and does not count."""
    size = x.shape[1:-1]
    counts = c.windows(tuple(n - 2 * (c.padding - margin) for n in size)).counts
    paddings = {"valid": ((0, 0),) * len(size), "same": same_padding(size, c.kernel, c.stride, 1)}
    for word, padding in paddings.items():
        axes = zip(size, c.kernel, padding, counts, strict=True)
        if all(pad[0] == margin and (n + sum(pad) - k) // c.stride + 1 == due for n, k, pad, due in axes):
            return _nd(name, c.kernel)(c.kernel, c.stride, word)(x)
    raise Unsupported('Keras pools with "valid" or "same" padding, and neither gives these windows')
