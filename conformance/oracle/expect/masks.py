"""The dropout masks that a backend reported: handed to the oracle, and held to what chance allows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from conformance.oracle.dropout import drawn_shape, keep_rate, mask_name, seed
from conformance.oracle.scope import Pass
from conformance.results.finding import Finding, Place
from conformance.spec import Array, Batch, Case, Dropout, Shape, StepResult, calls
from conformance.spec.record import Record

_SKEW = 0.5  # added to a count's σ, since the tail of a rare event is longer than a normal one's


class Drawn(NamedTuple):
    """One mask, with an entry for each independent draw."""

    layer: Dropout
    place: Pass
    kept: Array


class Count(NamedTuple):
    observed: Array
    expected: Array
    spread: float
    at: Place


def dropouts(case: Case) -> dict[Dropout, Shape]:
    """With the shape of one example's mask."""
    return {x: shape[1:] for x, shape in calls(case.model, case.data.shape) if isinstance(x, Dropout)}


def drawn_masks(case: Case, batch: Batch, results: Sequence[StepResult]) -> list[Drawn]:
    """Of one step, from one result for each data-parallel shard. Those that are malformed are left out."""
    found = []
    for layer, shape in dropouts(case).items():
        if any(_problem(layer, shape, result) for result in results):
            continue
        for rank, result in enumerate(results):
            sizes = [
                len(micro.arrays["input"]) for micro in batch.shard(case.loss, *result.shard).micro_batches
            ]
            for index, kept in enumerate(np.split(result.masks[layer.name], np.cumsum(sizes)[:-1])):
                if layer.whole_examples:
                    kept = np.reshape(kept.any(tuple(range(1, kept.ndim))), drawn_shape(layer, kept.shape))
                found.append(Drawn(layer, Pass(batch.label, rank, index), kept))
    return found


def with_masks(batch: Batch, masks: Sequence[Drawn]) -> Batch:
    micro_batches = []
    for index, micro in enumerate(batch.micro_batches):
        by_rank: dict[str, list[Array]] = {}
        for layer, place, kept in masks:
            if place.micro_batch == index:
                by_rank.setdefault(mask_name(layer), []).append(kept)
        joined = {name: np.concatenate(parts) for name, parts in by_rank.items()}
        micro_batches.append(replace(micro, arrays=micro.arrays | joined))
    return replace(batch, micro_batches=tuple(micro_batches))


def counts(steps: Sequence[Sequence[Drawn]]) -> Iterator[Count]:
    """For the last of these steps: how many draws were kept so far, and how many repeat another mask's."""
    number, now = len(steps), steps[-1]
    for layer in dict.fromkeys(mask.layer for mask in now):
        so_far = [mask.kept for step in steps for mask in step if mask.layer == layer]
        kept, size = sum(map(np.count_nonzero, so_far)), sum(x.size for x in so_far)
        yield _count(layer, kept, size * keep_rate(layer), size, "kept so far", number)
    for (layer, other), pairs in _neighbours(steps).items():
        same, due, size = 0, 0.0, 0
        for mask, earlier in pairs:
            n = min(mask.kept.size, earlier.kept.size)
            new, old = mask.kept.ravel()[:n], earlier.kept.ravel()[:n]
            rate, is_copy = keep_rate(layer), seed(layer, mask.place) == seed(earlier.layer, earlier.place)
            agreeing = int(np.count_nonzero(new == old))
            if is_copy:  # so they differ only where one draw lies between two rates
                due += n * (1 - abs(rate - keep_rate(earlier.layer)))
            else:
                due += np.where(old, rate, 1 - rate).sum()
            same, size = same + agreeing, size + n
        yield _count(layer, same, due, size, f"equal to {other}", number)


def _neighbours(steps: Sequence[Sequence[Drawn]]) -> dict[tuple[Dropout, str], list[tuple[Drawn, Drawn]]]:
    """Each mask with those that it would repeat if a generator were not moved on, or not split."""

    def by_place(masks: Sequence[Drawn]) -> dict[tuple[Dropout, int, int], Drawn]:
        return {(mask.layer, mask.place.rank, mask.place.micro_batch): mask for mask in masks}

    now, layers = by_place(steps[-1]), list(dict.fromkeys(mask.layer for mask in steps[-1]))
    layer_before = dict(zip(layers[1:], layers, strict=False))
    # The first step's come back when a resume starts the generator again.
    earlier_steps = {f"step {n}'s": by_place(steps[n - 1]) for n in {1, len(steps) - 1} if 0 < n < len(steps)}
    pairs: dict[tuple[Dropout, str], list[tuple[Drawn, Drawn]]] = {}
    for (layer, rank, index), mask in now.items():
        others = {name: masks.get((layer, rank, index)) for name, masks in earlier_steps.items()}
        others["the micro-batch before's"] = now.get((layer, rank, index - 1))
        others["the rank before's"] = now.get((layer, rank - 1, index))
        if before := layer_before.get(layer):
            others[f"{before.name}'s"] = now[before, rank, index]
        for name, other in others.items():
            if other:
                pairs.setdefault((layer, name), []).append((mask, other))
    return pairs


def _count(layer: Dropout, observed: float, due: float, draws: float, what: str, step: int) -> Count:
    spread = math.sqrt(draws * layer.rate * (1 - layer.rate)) + _SKEW
    return Count(
        np.asarray(observed), np.asarray(due), spread, Place("forward", f"{mask_name(layer)}, {what}", step)
    )


def malformed_masks(case: Case, record: Record) -> Iterator[Finding]:
    for layer, shape in dropouts(case).items():
        for number, step in (each for trace in record for each in enumerate(trace.steps, start=1)):
            if problem := _problem(layer, shape, step.result):
                yield Finding(stage="setup", tensor=mask_name(layer), ok=False, message=problem, step=number)


def _problem(layer: Dropout, shape: Shape, result: StepResult) -> str:
    mask, due = result.masks.get(layer.name), (*result.output.shape[:1], *shape)
    if mask is None:
        return "missing from the result's masks"
    return (
        ""
        if (mask.dtype, mask.shape) == (np.dtype(bool), due)
        else f"is {mask.dtype} {mask.shape}, should be bool {due}"
    )
