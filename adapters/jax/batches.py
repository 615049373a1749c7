"""Batches on their way to the devices, and per-example results on their way back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance import spec
from conformance.spec import Array, Arrays, Batch, Case, MicroBatch

from .backward import DeviceBatch
from .layouts import flax_axes, to_flax
from .sharding import Plan


def to_devices(plan: Plan, shards: Sequence[Batch], passes: int) -> list[DeviceBatch]:
    """MultiSteps takes the mean over its passes, and shares are made to be summed."""
    micro_batches = []
    for parts in zip(*(shard.micro_batches for shard in shards), strict=True):
        arrays: dict[str, Any] = plan.place(_joined(parts), plan.batch_split)
        inputs = {name: arrays.pop(name) for name in parts[0].differentiable()}
        micro_batches.append(DeviceBatch(inputs, arrays, np.array([part.share * passes for part in parts])))
    return micro_batches


def own_rows(per_micro_batch: Sequence[Array], shards: Sequence[Batch], index: int) -> Array:
    """One shard's examples, without padding."""
    pairs = zip(per_micro_batch, shards[index].micro_batches, strict=True)
    return np.concatenate([np.split(x, len(shards))[index][: _examples(micro)] for x, micro in pairs])


def addends(case: Case, due: spec.Injection | None, index: int, passes: int) -> tuple[Arrays, Arrays]:
    """What one of a step's passes adds to gradients, before and after unscaling.

    Where nothing is due it adds zeros, so that one program serves every step.
    """
    shapes, axes = case.trainable(), flax_axes(case.model)
    early: Arrays = {}
    late: Arrays = {}
    for injection in case.injections:
        name = injection.param
        arrays, when = (
            (late, passes - 1) if injection.after_unscaling else (early, injection.micro_batch % passes)
        )
        addend = to_flax(spec.injected(injection, shapes[name]), axes[name])
        if injection == due and when == index:
            arrays[name] = addend
        arrays.setdefault(name, np.zeros_like(addend))
    return early, late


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
