"""Between the spec's weights, which have their outputs first, and Flax's kernels, which have them last."""

import numpy as np

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Array, param_shapes

Axes = tuple[int, ...]


def tables(model: spec.Model) -> set[str]:
    """The weights that are looked up or used as they are. They have the same axes everywhere."""
    return _params_of(model, spec.Embedding, spec.EmbeddingBags, spec.Positions, spec.Learned)


def flax_axes(model: spec.Model) -> dict[str, Axes]:
    """For each parameter, the spec's axes in Flax's order."""
    unchanged, of_experts = tables(model), _params_of(model, spec.Experts)

    def axes(name: str, ndim: int) -> Axes:
        if name in unchanged or ndim < 2:
            return tuple(range(ndim))
        return (0, 2, 1) if name in of_experts and ndim == 3 else _kernel_axes(ndim)

    return {name: axes(name, len(shape)) for name, shape in param_shapes(model).items()}


def _params_of(model: spec.Model, *kinds: type[spec.Layer]) -> set[str]:
    return {name for x in spec.all_layers(model) if isinstance(x, kinds) for name in x.param_shapes()}


def _kernel_axes(ndim: int) -> Axes:
    return (*range(2, ndim), 1, 0)


def to_flax(x: Array, axes: Axes) -> Array:
    return x.transpose(axes) if x.ndim else x


def from_flax(x: Array, axes: Axes) -> Array:
    return np.array(x.transpose(np.argsort(axes)) if x.ndim else x, order="C")


def memory_order(layout: spec.Layout, ndim: int) -> Axes | None:
    """A kernel's axes from major to minor, if the layout asks for another order than JAX's own."""
    if layout == "strided":
        raise Unsupported("a JAX array is never a strided view")
    if layout == "channels-last" and ndim == 4:
        return 3, 0, 1, 2
    if layout == "transposed" and ndim > 1:
        return (*range(ndim - 2), ndim - 1, ndim - 2)
    return None
