"""The dropout masks that a backend reported: handed to the oracle, and held to what chance allows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from conformance.oracle.dropout import drawn_shape, keep_rate, mask_name, seed
from conformance.oracle.scope import Pass
from conformance.results.finding import LIMIT, Finding, Place
from conformance.spec import Array, Batch, Case, Dropout, Shape, StepResult, calls
from conformance.spec.record import Record

_SKEW = 0.5  # added to a count's σ, since the tail of a rare event is longer than a normal one's
_AS_FIRST = "equal to the first step's"


class Drawn(NamedTuple):
    """One mask, with an entry for each independent draw."""

    layer: Dropout
    place: Pass
    kept: Array


ByPlace = dict[tuple[Dropout, int, int], Drawn]  # by layer, rank and micro-batch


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
    layers = [
        x for x, shape in dropouts(case).items() if not any(_problem(x, shape, each) for each in results)
    ]
    ends = [_ends_of_micro_batches(batch.shard(case.loss, *each.shard)) for each in results if layers]
    for layer in layers:
        for rank, result in enumerate(results):
            for index, kept in enumerate(np.split(result.masks[layer.name], ends[rank][:-1])):
                if layer.whole_examples:
                    kept = np.reshape(kept.any(tuple(range(1, kept.ndim))), drawn_shape(layer, kept.shape))
                found.append(Drawn(layer, Pass(batch.label, rank, index), kept))
    return found


def _ends_of_micro_batches(batch: Batch) -> Array:
    return np.cumsum([len(micro.arrays["input"]) for micro in batch.micro_batches])


def with_masks(batch: Batch, masks: Sequence[Drawn]) -> Batch:
    by_rank: list[dict[str, list[Array]]] = [{} for _ in batch.micro_batches]
    for layer, place, kept in masks:
        by_rank[place.micro_batch].setdefault(mask_name(layer), []).append(kept)
    micro_batches = (
        replace(micro, arrays=micro.arrays | {name: np.concatenate(parts) for name, parts in own.items()})
        for micro, own in zip(batch.micro_batches, by_rank, strict=True)
    )
    return replace(batch, micro_batches=tuple(micro_batches))


class Tally:
    """Counts draws over the steps of a run: those that were kept, and those that equal another mask's."""

    def __init__(self) -> None:
        self._first: ByPlace = {}
        self._last: ByPlace = {}
        self._sums: dict[tuple[Dropout, str], Array] = {}  # observed, due, and the number of draws

    def counts(self, masks: Sequence[Drawn], step: int) -> list[Count]:
        now = {(mask.layer, mask.place.rank, mask.place.micro_batch): mask for mask in masks}
        # A resume that starts the generator again repeats the first step once, which a sum would thin out.
        self._sums = {key: sums for key, sums in self._sums.items() if key[1] != _AS_FIRST}
        for mask in masks:
            self._add(mask.layer, "kept so far", mask.kept, np.full(mask.kept.shape, keep_rate(mask.layer)))
        for what, mask, other in _neighbours(now, self._last, self._first if step > 2 else {}):
            self._add(mask.layer, what, *_agreement(mask, other))
        self._first, self._last = self._first or now, now
        return [_count(layer, sums, what, step) for (layer, what), sums in self._sums.items()]

    def _add(self, layer: Dropout, what: str, events: Array, chances: Array) -> None:
        self._sums[layer, what] = self._sums.get((layer, what), 0) + np.array(
            [events.sum(), chances.sum(), events.size]
        )


def _neighbours(now: ByPlace, last: ByPlace, first: ByPlace) -> Iterator[tuple[str, Drawn, Drawn]]:
    """Each mask with those that it would repeat if a generator were not moved on, or not split."""
    layers = list(dict.fromkeys(layer for layer, _, _ in now))
    layer_before = dict(zip(layers[1:], layers, strict=False))
    for (layer, rank, index), mask in now.items():
        others = {
            "equal to the step before's": last.get((layer, rank, index)),
            _AS_FIRST: first.get((layer, rank, index)),
            "equal to the micro-batch before's": now.get((layer, rank, index - 1)),
            "equal to the rank before's": now.get((layer, rank - 1, index)),
        }
        if before := layer_before.get(layer):
            others[f"equal to {before.name}'s"] = now[before, rank, index]
        yield from ((what, mask, other) for what, other in others.items() if other)


def _agreement(mask: Drawn, other: Drawn) -> tuple[Array, Array]:
    """Where the two agree, and the chance of that."""
    size, rate = min(mask.kept.size, other.kept.size), keep_rate(mask.layer)
    new, old = mask.kept.ravel()[:size], other.kept.ravel()[:size]
    if seed(mask.layer, mask.place) == seed(other.layer, other.place):
        # The same draws, so the masks differ only where one lies between the two rates.
        return new == old, np.full(size, 1 - abs(rate - keep_rate(other.layer)))
    return new == old, np.where(old, rate, 1 - rate)


def too_few_draws(case: Case) -> list[str]:
    """The layers in which a mask that never changes would stay within the limit."""

    def shows(layer: Dropout, shape: Shape) -> bool:
        draws = (case.steps - 1) * math.prod(drawn_shape(layer, (case.data.shape[0], *shape)))
        return 2 * draws * layer.rate * (1 - layer.rate) > LIMIT * _spread(layer, draws)

    return [layer.name for layer, shape in dropouts(case).items() if not shows(layer, shape)]


def _spread(layer: Dropout, draws: float) -> float:
    return math.sqrt(draws * layer.rate * (1 - layer.rate)) + _SKEW


def _count(layer: Dropout, sums: Array, what: str, step: int) -> Count:
    observed, due, draws = sums
    at = Place("forward", f"{mask_name(layer)}, {what}", step)
    return Count(np.asarray(observed), np.asarray(due), _spread(layer, draws), at)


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
