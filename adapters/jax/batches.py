"""Batches on their way to the devices, and per-example results on their way back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance import spec
from conformance.spec import Array, Arrays, Batch, Case, MicroBatch

from .backward import Piece
from .layouts import flax_axes, to_flax
from .sharding import Plan


def to_pieces(plan: Plan, shards: Sequence[Batch]) -> list[Piece]:
    pieces = []
    for parts in zip(*(shard.micro_batches for shard in shards), strict=True):
        arrays: dict[str, Any] = plan.place(_joined(parts), plan.batch_split)
        inputs = {name: arrays.pop(name) for name in parts[0].differentiable()}
        pieces.append(Piece(inputs, arrays, np.array([part.share for part in parts])))
    return pieces


def own_rows(per_piece: Sequence[Array], shards: Sequence[Batch], index: int) -> Array:
    """One shard's examples, without padding."""
    pairs = zip(per_piece, shards[index].micro_batches, strict=True)
    return np.concatenate([np.split(x, len(shards))[index][: _examples(micro)] for x, micro in pairs])


def addends(case: Case, due: spec.Injection | None, *, after_unscaling: bool) -> Arrays:
    """What to add to gradients. Other steps add zeros, so that one program serves them all."""
    shapes, axes = case.trainable(), flax_axes(case.model)
    planned = [injection for injection in case.injections if injection.after_unscaling == after_unscaling]
    arrays = {injection.param: np.zeros(shapes[injection.param], np.float32) for injection in planned}
    if due and due.after_unscaling == after_unscaling:
        arrays[due.param] = spec.injected(due, shapes[due.param])
    return {name: to_flax(x, axes[name]) for name, x in arrays.items()}


def _joined(parts: Sequence[MicroBatch]) -> Arrays:
    """shard_map takes equal parts only, so a short one is padded, and "real" marks the true examples."""
    sizes = [_examples(part) for part in parts]

    def padded(x: Array) -> Array:
        return np.pad(x, [(0, max(sizes) - len(x))] + [(0, 0)] * (x.ndim - 1), mode="edge")

    arrays = {name: np.concatenate([padded(part.arrays[name]) for part in parts]) for name in parts[0].arrays}
    if min(sizes) < max(sizes):
        arrays["real"] = np.concatenate([np.arange(max(sizes)) < size for size in sizes])
    return arrays


def _examples(micro: MicroBatch) -> int:
    return len(micro.arrays["target"])
