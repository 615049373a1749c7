"""Attention, on `mx.fast.scaled_dot_product_attention`."""

from typing import Any

import mlx.core as mx

from conformance import spec
from conformance.adapter import Unsupported

from .arrays import Tensors


def mask_of(join: spec.Attend, length: int, batch: Tensors) -> Any:
    if join.padded:
        mask = batch["mask"][:, None, None, :]
    elif join.packed:
        mask = batch["documents"][:, None, :, None] == batch["documents"][:, None, None, :]
    else:
        return "causal" if join.causal else None
    # The kernel takes a mask or the word, not both.
    return mask & mx.tri(length, length, 0, mx.bool_) if join.causal else mask


def attend(join: spec.Attend, parts: list[mx.array], batch: Tensors) -> mx.array:
    kernel, (q, k, v) = mx.fast.scaled_dot_product_attention, (x.swapaxes(1, 2) for x in parts)
    window: dict[str, Any] = {"window_size": join.window} if join.window else {}
    if window and "window_size" not in str(kernel.__doc__):  # its signature cannot be inspected
        raise Unsupported("this release of MLX has no `window_size` in its attention")
    y = kernel(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask_of(join, q.shape[2], batch), **window)
    return y.swapaxes(1, 2).flatten(2)
