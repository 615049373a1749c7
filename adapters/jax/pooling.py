"""Pooling over channels-last images. Flax has no ceil mode, so that becomes padding at the far end."""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from conformance import spec

from ..layers import tiling_window


def max_pool(layer: spec.MaxPool, x: Array) -> Array:
    padding = [(layer.padding, layer.padding + extra) for extra in _overhang(layer, x)]
    return _pool(nn.max_pool, layer, x, padding=padding)


def avg_pool(layer: spec.AvgPool, x: Array) -> Array:
    overhang, margin = _overhang(layer, x), layer.padding
    counted = layer.count_padding and not any(overhang)
    if layer.count_padding and any(overhang):
        # Flax counts all padding or none, so the part that counts joins the image.
        x, margin = jnp.pad(x, [(0, 0), *[(margin, margin)] * len(overhang), (0, 0)]), 0
    padding = [(margin, margin + extra) for extra in overhang]
    return _pool(nn.avg_pool, layer, x, padding=padding, count_include_pad=counted)


def adaptive_pool(layer: spec.AdaptiveAvgPool | spec.AdaptiveMaxPool, x: Array) -> Array:
    window = tiling_window(layer, x.shape[1:-1], "Flax")
    pool: Any = nn.max_pool if isinstance(layer, spec.AdaptiveMaxPool) else nn.avg_pool
    return jnp.asarray(pool(x, window, window))


def _pool(pool: Any, layer: spec.MaxPool | spec.AvgPool, x: Array, **options: Any) -> Array:
    return jnp.asarray(pool(x, layer.kernel, (layer.stride,) * len(layer.kernel), **options))


def _overhang(layer: spec.MaxPool | spec.AvgPool, x: Array) -> list[int]:
    """How far the last window of each axis reaches beyond the padding."""
    size = x.shape[1:-1]
    return [
        max((count - 1) * layer.stride + kernel - length - 2 * layer.padding, 0)
        for count, kernel, length in zip(layer.windows(size).counts, layer.kernel, size, strict=True)
    ]
