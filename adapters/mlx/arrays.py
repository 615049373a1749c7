"""Arrays into and out of MLX, whose images and kernels have their channels last."""

import mlx.core as mx
import numpy as np

from conformance import spec
from conformance.spec import Array, numpy_dtype

Tensors = dict[str, mx.array]
Axes = tuple[int, ...] | None  # the spec's axes in MLX's order, where that is another


def to_mlx(array: Array, axes: Axes = None) -> mx.array:
    dtype = getattr(mx, "bool_" if array.dtype == bool else array.dtype.name)  # or float64 is narrowed
    return mx.array((array.transpose(axes) if axes else array).copy(), dtype)


def to_numpy(x: mx.array, axes: Axes = None) -> Array:
    if x.dtype == mx.bfloat16:  # the buffer protocol has no code for it
        return to_numpy(x.astype(mx.float32), axes).astype(numpy_dtype("bfloat16"))
    return np.array(x).transpose(np.argsort(axes)) if axes else np.array(x)


def kernel_axes(model: spec.Model) -> dict[str, Axes]:
    """MLX's kernels are (outputs, *window, inputs), those of transposed convolutions too."""
    axes: dict[str, Axes] = {}
    for layer in spec.all_layers(model):
        if isinstance(layer, spec.Conv | spec.ConvTranspose):
            outputs, inputs = (0, 1) if isinstance(layer, spec.Conv) else (1, 0)
            axes[f"{layer.name}.weight"] = (outputs, *range(2, 2 + len(layer.kernel)), inputs)
    return axes


def laid_out(x: mx.array, layout: spec.Layout) -> mx.array:
    """The same values at other strides. Kernels are channels-last as they are."""
    if layout == "transposed" and x.ndim > 1:
        return mx.contiguous(x.swapaxes(-1, -2)).swapaxes(-1, -2)
    if layout == "strided":
        return mx.stack([x, x], -1)[..., 0]
    return x
