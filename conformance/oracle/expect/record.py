"""Pairs each tensor of a record with what the oracle expects of it.

Each step starts from the state that the backend reported before it, and each update is replayed on
the backend's own gradients. So one error shows in one place, and rounding does not build up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from conformance.oracle.expect.cache import NO_CACHE, Cache
from conformance.oracle.expect.ensemble import Estimate, Sigma, adjusted, zero_where
from conformance.oracle.expect.masks import Tally, drawn_masks, with_masks
from conformance.oracle.expect.sampling import can_be_sampled, filled_in, sample, shrunk
from conformance.oracle.expect.step import Key, StepStart, expect_forward_backward, expect_update
from conformance.oracle.expect.structure import is_optional, malformed, named_state, structural_findings
from conformance.oracle.storage import error_of_storing
from conformance.oracle.tables import looked_up
from conformance.oracle.update import restored
from conformance.results.finding import LIMIT, Finding, Place
from conformance.spec import PRECISIONS, Array, Arrays, Case, State, StepResult, sparse_params
from conformance.spec.inputs import Inputs
from conformance.spec.precision import UNIT_ROUNDOFF
from conformance.spec.record import Record, Step, flatten_slots, owner_of, prefixed

Estimates = dict[Key, Estimate]


class Expectation(NamedTuple):
    """One tensor, ready for the judge."""

    observed: Array | None
    expected: Array
    spread: Sigma
    at: Place
    may_overflow: bool = False


def expect(
    case: Case, inputs: Inputs, record: Record, device: str = "cpu", cache: Cache = NO_CACHE
) -> tuple[list[Expectation], list[Finding]]:
    """Every tensor of the record, and what is wrong with its structure."""
    steps = expect_each_step(case, inputs, record, cache=cache)
    return list(chain.from_iterable(steps)), list(structural_findings(case, inputs.state, record, device))


def expect_each_step(
    case: Case,
    inputs: Inputs,
    record: Record,
    *,
    bounded: bool = True,
    opening: Estimates | None = None,
    cache: Cache = NO_CACHE,
) -> Iterator[list[Expectation]]:
    """The `reference` stage holds the oracle's own first step, end to end.

    With `bounded` off there is no ensemble, and so no spread. `opening` saves computing the first
    step's forward and backward pass again, since only the masks in a record change it.
    """
    labels = [None] if len(record) == 1 else range(len(record))
    yield [
        c for t, rank in zip(record, labels, strict=True) for c in _kept(case, t.initial, inputs.state, rank)
    ]
    before = [_as_stored(case, trace.initial, inputs.state) for trace in record]
    tally, spoilt = Tally(), spoilt_step(case, record)
    for number, batch in enumerate(inputs.batches, start=1):
        steps = [trace.steps[number - 1] for trace in record]
        # A fresh optimizer shows only after its step how it stores its slots.
        before = [replace(old, storage=step.state.storage) for old, step in zip(before, steps, strict=True)]
        shards = [step.result.shard[0] for step in steps]
        states = [before[shards.index(shard)] for shard in range(steps[0].result.shard[1])]
        masks = drawn_masks(case, batch, [steps[shards.index(n)].result for n in range(len(states))])
        start = StepStart(case, states, with_masks(batch, masks), steps[0].result.products)
        estimates = (
            opening
            if opening and number == 1 and not masks
            else cache.recall(expect_forward_backward, start, end_to_end=number == 1, bounded=bounded)
        )
        found = [Expectation(*each) for each in tally.counts(masks, number)]
        for rank, (step, label) in enumerate(zip(steps, labels, strict=True)):
            observed = _observed(case, step)
            for stage, name, due in _due(start, estimates, rank, before[rank], step, bounded, cache):
                value = whole_loss(steps) if (stage, name) == ("reference", "loss") else observed.get(name)
                if value is not None or not is_optional(name):
                    found.append(
                        Expectation(
                            value, *due, Place(stage, name, number, label), batch.injection is not None
                        )
                    )
            if step.resumed and number != spoilt:
                found += _same(case, step.resumed, restored(step.state), number + 1, label)
        yield found
        if number == spoilt:
            return
        before = [step.resumed or step.state for step in steps]
        if any(next(malformed(case, state, inputs.state), None) for state in before):
            return  # the setup stage says why


def spoilt_step(case: Case, record: Record) -> int | None:
    """The first whose injected overflow has reached the weights. The next then has no right answer."""
    for step in sorted(each.step for each in case.injections if each.step <= len(record[0].steps)):
        if not all(
            np.isfinite(x).all() for trace in record for x in trace.steps[step - 1].state.params.values()
        ):
            return step
    return None


def _due(
    start: StepStart, estimates: Estimates, rank: int, before: State, step: Step, bounded: bool, cache: Cache
) -> Iterator[tuple[str, str, Estimate]]:
    result, usable = step.result, {}
    for (shard, stage, name), due in estimates.items():
        kind, _, param = name.partition("/")
        if shard != result.shard[0]:
            continue
        if kind == "grad":
            usable[param] = param in result.grads and result.grads[param].shape == due.value.shape
        if not (kind == "grad" and param in result.hidden_grads):
            yield stage, name, due
    for param in sorted(result.grads.keys() - usable.keys()):
        yield "gradient", f"grad/{param}", Estimate(np.zeros(result.grads[param].shape))
    old = prefixed("param", before.params)
    quantised = [name for name, storage in flatten_slots(before.storage).items() if storage.is_quantised]
    for name, (value, sigma) in _update(start, rank, before, step, usable, bounded, cache).items():
        if name in quantised and not np.isfinite(value).all():
            continue  # a value that is not finite rightly spoils all that share its scale
        if name in old:
            untouched = (value == old[name]) & ~_pushed(start, owner_of(name), result, usable)
            sigma = _unless_touched(start.case, untouched, value, sigma, all(usable.values()))
        yield "update", name, Estimate(value, sigma)


def _pushed(start: StepStart, param: str, result: StepResult, usable: dict[str, bool]) -> Array:
    """The elements that have a gradient. If one stands still, that may be by chance or by an underflow."""
    if not usable.get(param):
        return np.asarray(False)
    pushed = np.asarray(result.grads[param] != 0)
    if param in sparse_params(start.case.model):  # the terms of a row may cancel
        pushed |= looked_up(start.case.model, param, start.batch) > 1
    return pushed


def _unless_touched(case: Case, untouched: Array, weight: Array, sigma: Sigma, is_replayed: bool) -> Sigma:
    """A weight that the update does not touch has to keep its bits.

    But one may stand still by chance, as where its decay cancels its momentum. A replay's spread shows that.
    """
    if not is_replayed:
        return zero_where(untouched, sigma)
    mere_rounding = LIMIT * UNIT_ROUNDOFF[PRECISIONS[case.precision].weights] * np.abs(weight)
    return adjusted(sigma, lambda x: np.where(untouched & (x <= mere_rounding), 0.0, x))


def _update(
    start: StepStart,
    rank: int,
    before: State,
    step: Step,
    usable: dict[str, bool],
    bounded: bool,
    cache: Cache,
) -> dict[str, Estimate]:
    case, result = start.case, step.result
    large = [name for name in can_be_sampled(case, before.params) if name in usable]
    if not (bounded and large and all(usable.values())):
        return cache.recall(expect_update, start, rank, before, result, usable, bounded=bounded)
    exact, observed = expect_update(start, rank, before, result, usable, bounded=False), _observed(case, step)
    chosen = {name: sample(case, name, result.grads[name], observed, exact) for name in large}
    spreads = cache.recall(expect_update, start, rank, *shrunk(before, result, chosen), usable, bounded=True)
    return {
        name: filled_in(case, name, due.value, spreads[name].sigma, chosen) for name, due in exact.items()
    }


def _kept(case: Case, state: State, given: State, rank: int | None) -> Iterator[Expectation]:
    storage = flatten_slots(state.storage)
    for each in _same(case, state, given, 0, rank):
        lossy = storage.get(each.at.tensor)
        yield each._replace(spread=error_of_storing(case, lossy, each.expected)) if lossy else each


def _as_stored(case: Case, state: State, given: State) -> State:
    """The first step starts from what was given, but for slots that could not be kept exactly."""
    if not state.storage or next(malformed(case, state, given), None):
        return given
    slots = {
        param: held | {name: state.slots[param][name] for name in state.storage.get(param, ())}
        for param, held in given.slots.items()
    }
    return replace(given, slots=slots)


def _same(case: Case, state: State, given: State, step: int, rank: int | None) -> Iterator[Expectation]:
    found = named_state(case, state)
    for name, x in named_state(case, given).items():
        if name in found:  # `malformed` reports the others
            yield Expectation(found[name], x.astype(np.float64), 0.0, Place("setup", name, step, rank))


def whole_loss(steps: Sequence[Step]) -> Array:
    return np.asarray(sum({step.result.shard: step.result.loss for step in steps}.values()))


def _observed(case: Case, step: Step) -> Arrays:
    result = step.result
    return {
        "loss": np.asarray(result.loss),
        "output": result.output,
        **prefixed("input_grad", result.input_grads),
        **prefixed("grad", result.grads),
        **prefixed("handed_grad", result.handed_grads or {}),
        **prefixed("left_grad", result.left_grads or {}),
        **named_state(case, step.state),
    }
