"""Reading an array at other places: resizing, grid sampling and scattering."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates

from conformance import spec
from conformance.adapter import Unsupported

from .scope import Scope


def resize(layer: spec.Resize, x: Array, scope: Scope) -> Array:
    """Of channels-last images."""
    if layer.align_corners:
        raise Unsupported("jax.image.resize has no align_corners")
    method: str = layer.method
    if method == "cubic" and not layer.antialias and scope.remedied:
        if not hasattr(jax.image.ResizeMethod, "CUBIC_PYTORCH"):
            raise Unsupported("this jax.image.resize has no cubic-pytorch")
        method = "cubic-pytorch"
    return jnp.asarray(jax.image.resize(x, (len(x), *layer.size, x.shape[-1]), method, layer.antialias))


def grid_sample(join: spec.GridSample, parts: list[Array], _: Scope) -> Array:
    """map_coordinates reads one channel of one image, and counts in cells."""
    images, grids = parts
    reflection = "mirror" if join.align_corners else "reflect"
    mode = {"zeros": "constant", "border": "nearest", "reflection": reflection}[join.padding]
    coordinates = [
        (grids[..., axis] * (length - join.align_corners) + (length - 1)) / 2
        for axis, length in zip((1, 0), images.shape[2:], strict=True)
    ]
    read = jax.vmap(jax.vmap(partial(map_coordinates, order=1, mode=mode), (0, None)))
    return jnp.asarray(read(images, coordinates))


def scatter(layer: spec.Scatter, x: Array, _: Scope) -> Array:
    """JAX has no mean of segments, and its maximum of an empty one is -inf, so its users count."""
    reduce = jax.ops.segment_max if layer.reduce == "max" else jax.ops.segment_sum
    y = jnp.moveaxis(reduce(jnp.moveaxis(x, layer.axis, 0), np.array(layer.indices), layer.size), 0, -1)
    counts = np.bincount(layer.indices, minlength=layer.size)
    if layer.reduce == "mean":
        y /= np.maximum(counts, 1).astype(y.dtype)
    return jnp.moveaxis(jnp.where(counts > 0, y, 0), -1, layer.axis)
