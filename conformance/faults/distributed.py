"""Faults that take several ranks. Those about shards assume two, split along the first axis."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance import spec
from conformance.faults.fault import Fault
from conformance.oracle import backward, loop, update
from conformance.oracle.backward import total
from conformance.oracle.loop import Tensors
from conformance.oracle.ops import gather, where
from conformance.oracle.tensor import Tensor


def _first_shard(x: Tensor) -> Tensor:
    rows = x.shape[0]
    return x.lift((np.arange(rows) < (rows + 1) // 2).reshape(-1, *(1,) * (len(x.shape) - 1)))


def _shards_swapped(x: Tensor) -> Tensor:
    return gather(x.swap(0, -1), np.roll(np.arange(x.shape[0]), x.shape[0] // 2)).swap(0, -1)


def _of_experts(summary: str, change: Callable[[Tensor], Tensor]) -> Fault:
    def changed(grads: Tensors) -> Tensors:
        stacked = (name for name in grads if name.endswith((".gate_up.weight", ".down.weight")))
        return grads | {name: change(grads[name]) for name in stacked if len(grads[name].shape) == 3}

    return Fault(summary, {backward.after_backward: changed}, when="experts")


def _clipped_by_local_norm(clip: spec.ClipNorm, grads: Tensors) -> Tensors:
    first = [where(_first_shard(g), g, 0) for g in grads.values()]
    second = [where(_first_shard(g), 0, g) for g in grads.values()]
    factors = [loop.clip_factor(clip.limit, loop.joint_norm(shards)) for shards in (first, second)]
    return {name: g * where(_first_shard(g), *factors) for name, g in grads.items()}


def _mean_of_rank_means(weights: list[list[float]], rank: int) -> list[float]:
    return [weight / sum(weights[rank]) / len(weights) for weight in weights[rank]]


_FAULTS = {
    "all-reduce-missing": Fault(
        "each rank keeps the gradient of its own data",
        {backward.all_reduce: lambda grads, rank: grads[rank] * len(grads)},
    ),
    "all-reduce-sums": Fault(
        "gradients are summed over ranks, not averaged",
        {backward.all_reduce: lambda grads, _: total(grads) * len(grads)},
    ),
    "all-reduce-divides-twice": Fault(
        "gradients are divided by the number of ranks twice",
        {backward.all_reduce: lambda grads, _: total(grads) / len(grads)},
    ),
    "stale-replica": Fault(
        "rank 1 keeps its old weights", {update.kept: lambda _, rank, old, new: old if rank == 1 else new}
    ),
    "buffers-from-first-rank": Fault(
        "every rank starts a step from rank 0's running statistics (as in PyTorch's DDP)",
        {backward.opening_buffers: lambda states, _: states[0].buffers},
        when="batchnorm",
    ),
    "shards-gathered-backwards": Fault(
        "the shards of a gradient are joined in the wrong order",
        {backward.all_reduce: lambda grads, _: _shards_swapped(total(grads))},
    ),
    "clip-by-local-norm": Fault(
        "each rank clips its shards by their own norm", {loop.clip_by_norm: _clipped_by_local_norm}
    ),
    "mean-of-rank-means": Fault(
        "each rank counts the same, whatever its number of labels", {backward.shares: _mean_of_rank_means}
    ),
    "expert-gradients-summed": _of_experts(
        "the experts' gradients are summed over ranks, while the others are averaged", lambda g: g * 2
    ),
    "different-experts-averaged": _of_experts(
        "the ranks average the gradients of different experts, as if they were replicas",
        lambda g: total([g, _shards_swapped(g)]) / 2,
    ),
}
FAULTS = {name: replace(fault, ranks=2) for name, fault in _FAULTS.items()}
