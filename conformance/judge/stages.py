"""Pairs each tensor of a record with what the oracle expects of it.

Each step starts from the state that the backend reported before it, and each update is replayed on
the backend's own gradients. So one error shows in one place, and rounding does not build up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from conformance.judge.bound import spread
from conformance.judge.comparison import Comparison
from conformance.judge.setup import is_optional, malformed, named_state
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.backward import Pass, backward, total
from conformance.oracle.tensor import Tensor, constant
from conformance.oracle.update import restored, update
from conformance.spec import Arrays, Batch, Case, State, StepResult
from conformance.spec.inputs import Inputs
from conformance.spec.record import Record, Step, flatten_slots, prefixed

STAGES = ("setup", "forward", "gradient", "buffers", "update", "reference")

_Expected = dict[tuple[int, str, str], Tensor]  # by rank, stage and tensor


@dataclass(frozen=True)
class _Moment:
    """One step of all ranks."""

    number: int
    batch: Batch
    before: Sequence[State]
    steps: Sequence[Step]


def comparisons(case: Case, inputs: Inputs, record: Record, *, bounded: bool = True) -> Iterator[Comparison]:
    """In order of steps. The `reference` stage holds the oracle's own first step, end to end.

    With `bounded` off there is no ensemble, and only the errors mean something.
    """
    ranks = [None] if len(record) == 1 else range(len(record))
    for rank, trace in zip(ranks, record, strict=True):
        yield from _same_state(case, trace.initial, inputs.state, 0, rank)
    before = [inputs.state] * len(record)
    for number, batch in enumerate(inputs.batches, start=1):
        steps = [trace.steps[number - 1] for trace in record]
        yield from _step(case, _Moment(number, batch, before, steps), bounded)
        for rank, step in zip(ranks, steps, strict=True):
            if step.resumed:
                yield from _same_state(case, step.resumed, restored(step.state), number + 1, rank)
        before = [step.resumed or step.state for step in steps]
        if any(next(malformed(case, state, inputs.state), None) for state in before):
            return  # the setup stage says why


def first_step(case: Case, inputs: Inputs) -> Arrays:
    """What a reference stores: the loss and the updated weights of the first step, in float64."""
    arithmetic, batch = Arithmetic(), inputs.batches[0]
    with np.errstate(all="ignore"):
        passes = backward(case, [inputs.state], batch, arithmetic)
        return {name: x.numpy() for name, x in _end_to_end(case, inputs.state, passes, batch).items()}


def _same_state(case: Case, state: State, given: State, step: int, rank: int | None) -> Iterator[Comparison]:
    found = named_state(case, state)
    for name, x in named_state(case, given).items():
        if name in found:  # `malformed` reports the others
            yield Comparison("setup", name, step, rank, found[name], x.astype(np.float64))


def _step(case: Case, moment: _Moment, bounded: bool) -> list[Comparison]:
    with np.errstate(all="ignore"):
        run = partial(_expect, case, moment)
        exact = {key: tensor.numpy() for key, tensor in run(Arithmetic()).items()}
        sigmas = spread(case, run, exact) if bounded else {}
    observed = [_observed(case, step) for step in moment.steps]
    before = [prefixed("param", state.params) for state in moment.before]
    shard_losses = {step.result.shard: step.result.loss for step in moment.steps}
    found = []
    for key, expected in exact.items():
        rank, stage, name = key
        value, sigma = observed[rank].get(name), sigmas.get(key, 0.0)
        if (stage, name) == ("reference", "loss"):
            value = np.asarray(sum(shard_losses.values()))
        elif stage == "update" and name in before[rank]:
            sigma = np.where(expected == before[rank][name], 0.0, sigma)  # untouched: keeps its bits
        elif value is None and is_optional(name):
            continue
        shown_rank = rank if len(observed) > 1 else None
        injected = moment.batch.injection is not None
        found.append(Comparison(stage, name, moment.number, shown_rank, value, expected, sigma, injected))
    return found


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


def _expect(case: Case, moment: _Moment, arithmetic: Arithmetic) -> _Expected:
    shards = [step.result.shard[0] for step in moment.steps]
    states = [moment.before[shards.index(shard)] for shard in range(moment.steps[0].result.shard[1])]
    passes = backward(case, states, moment.batch, arithmetic)
    reference = _end_to_end(case, states[0], passes, moment.batch) if moment.number == 1 else {}
    expected = {}
    for rank, (state, step) in enumerate(zip(moment.before, moment.steps, strict=True)):
        seen = passes[shards[rank]]
        stages = {
            "forward": {"loss": seen.loss, "output": seen.output},
            "gradient": prefixed("input_grad", seen.input_grads)
            | prefixed("grad", _grads(seen, step.result)),
            "buffers": prefixed("buffer", seen.buffers),
            "update": _replay(case, state, seen, step.result, moment.batch),
            "reference": reference,
        }
        expected |= {(rank, stage, name): x for stage, named in stages.items() for name, x in named.items()}
    return expected


def _grads(seen: Pass, result: StepResult) -> dict[str, Tensor]:
    """The gradients that are due, and zeros for any that the backend reports beyond them."""
    due = {name: g for name, g in seen.grads.items() if name not in result.hidden_grads}
    return {name: seen.loss.lift(np.zeros(g.shape)) for name, g in result.grads.items()} | due


def _replay(case: Case, state: State, seen: Pass, result: StepResult, batch: Batch) -> dict[str, Tensor]:
    arithmetic = seen.loss.arithmetic
    own = {name: constant(g, arithmetic) for name, g in result.grads.items()}
    # Where the backend's own gradient is hidden or unusable, its update is judged end to end.
    grads = {
        name: own[name] if name in own and own[name].shape == g.shape else g for name, g in seen.grads.items()
    }
    new = update(case, state, grads, batch, arithmetic)
    expected = {name: constant(x, arithmetic) for name, x in named_state(case, State({})).items()}
    expected |= prefixed("param", new.params) | flatten_slots(new.slots)
    expected |= {f"counter/{name}": constant(x, arithmetic) for name, x in new.counters.items()}
    if result.handed_grads is not None:
        expected |= prefixed("handed_grad", {n: g for n, g in new.handed_grads.items() if n in own})
    if result.left_grads is not None:
        expected |= prefixed(
            "left_grad", {n: g for n, g in new.left_grads.items() if n in own and n in grads}
        )
    return expected


def _end_to_end(case: Case, state: State, passes: list[Pass], batch: Batch) -> dict[str, Tensor]:
    new = update(case, state, passes[0].grads, batch, passes[0].loss.arithmetic)
    return {"loss": total([seen.loss for seen in passes])} | prefixed("param", new.params)
