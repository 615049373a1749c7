"""Plants every fault in a float32 NumPy run of one case, and sees who notices."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

import numpy as np
from msgspec import Struct

from conformance.diagnosis.case import Symptoms, causes_of
from conformance.diagnosis.search import named
from conformance.diagnosis.what_if import WhatIf
from conformance.faults import FAULTS
from conformance.faults.fault import Fault, planted
from conformance.judge import judge_all
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.record import Estimates, expect_each_step
from conformance.oracle.expect.step import StepStart, expect_forward_backward
from conformance.oracle.step import simulate, train_step
from conformance.results.finding import LIMIT, STAGES
from conformance.spec import Array, Case
from conformance.spec.inputs import Inputs, generate
from conformance.spec.record import Record

# What people use instead of this package, as (relative, absolute). Only ever a baseline.
FIXED_TOLERANCES = {"assert_close": (1.3e-6, 1e-5), "5e-5": (0.0, 5e-5)}


class PlantedRun(Struct, frozen=True):
    """One run. `fault` is empty for the correct one."""

    fault: str
    case: str
    ranks: int
    score: float  # the highest up to the first step that fails
    stage: str | None  # None if it passed
    rejected_by: tuple[str, ...]  # the fixed tolerances that its losses, weights and buffers break


@np.errstate(all="ignore")
def planted_runs(case: Case, faults: Collection[Fault] = FAULTS.values()) -> list[PlantedRun]:
    """The correct runs, and one for each fault that changes what the case gives."""
    inputs = generate(case)

    def run(faults: list[Fault], ranks: int, dtype: str = case.precision) -> Record:
        with planted(faults, case) as changed:
            return simulate(changed, inputs, Arithmetic(dtype=dtype), ranks)

    @cache
    def baseline(ranks: int) -> tuple[WhatIf, Record, Estimates]:
        start = StepStart(case, [inputs.state] * ranks, inputs.batches[0])
        opening = expect_forward_backward(start, end_to_end=False, bounded=True)
        return WhatIf(case, inputs, run([], ranks)), run([], ranks, "float64"), opening

    def judged(name: str, record: Record) -> PlantedRun:
        _, exact, opening = baseline(len(record))
        score, failed = 0.0, []
        for expectations in expect_each_step(case, inputs, record, opening=opening):
            step = judge_all(expectations).comparisons
            score = max(score, *(comparison.score for comparison in step))
            if score > LIMIT:
                failed = [(c.at.step, STAGES.index(c.at.stage)) for c in step if not c.ok]
                break
        rejected = tuple(name for name, limits in FIXED_TOLERANCES.items() if _breaks(record, exact, *limits))
        return PlantedRun(
            name, case.name, len(record), score, STAGES[min(failed)[1]] if failed else None, rejected
        )

    found = []
    for ranks in sorted({fault.ranks for fault in faults}):
        if ranks > 1 and not _splits(case, inputs, ranks):
            continue
        correct = baseline(ranks)[0]
        found.append(judged("", correct.record))
        for fault in correct.touching(fault for fault in faults if fault.ranks == ranks):
            record = run([fault], ranks)
            if not _agree(_everything(record), _everything(correct.record), np.array_equal):
                found.append(judged(fault.name, record))
    return found


@np.errstate(all="ignore")
def symptoms_of(case: Case, fault: Fault) -> Symptoms:
    """What the diagnosis would be given, had a backend this fault."""
    inputs = generate(case)
    with planted([fault], case) as changed:
        record = simulate(changed, inputs, Arithmetic(dtype=case.precision), fault.ranks)
    run = WhatIf(case, inputs, record)
    return Symptoms(run, run.judged([]), [], ())


@np.errstate(all="ignore")
def is_named(case: Case, name: str) -> bool:
    """Whether the fault is among the causes that a run of the case would print."""
    symptoms = symptoms_of(case, fault := FAULTS[name])
    # The first round names every such fault that fits, so the others need not be tried.
    if not fault.rounding_only and fault in symptoms.suspects and symptoms.explained_by(fault):
        return True
    return any(named(name) in cause.split("; and ") for cause in causes_of(symptoms))


@np.errstate(all="ignore")
def changes_nothing(case: Case, assumed: Sequence[Fault], fault: Fault) -> bool:
    def run(faults: Sequence[Fault]) -> Iterator[Array]:
        with planted(faults, case) as changed:
            return _everything(simulate(changed, generate(case), Arithmetic()))

    return _agree(run(assumed), run([*assumed, fault]), np.array_equal)


def _splits(case: Case, inputs: Inputs, ranks: int) -> bool:
    """Whether so many ranks can share the batches: each needs a label, and two values for a variance."""
    shards = (batch.shard(case.loss, rank, ranks) for batch in inputs.batches for rank in range(ranks))
    return all(micro.share for shard in shards for micro in shard.micro_batches) and all(
        np.isfinite(x).all()
        for step in train_step(case, [inputs.state] * ranks, inputs.batches[0], Arithmetic())
        for x in step.state.buffers.values()
    )


def _breaks(record: Record, exact: Record, relative: float, absolute: float) -> bool:
    def close(x: Array, right: Array) -> bool:
        return bool(np.allclose(x, right, rtol=relative, atol=absolute, equal_nan=True))

    return not _agree(_results(record), _results(exact), close)


def _agree(first: Iterator[Array], second: Iterator[Array], same: Callable[[Array, Array], bool]) -> bool:
    xs, ys = list(first), list(second)
    return len(xs) == len(ys) and all(
        same(np.nan_to_num(x), np.nan_to_num(y)) for x, y in zip(xs, ys, strict=True)
    )


def _results(record: Record) -> Iterator[Array]:
    for step in (step for trace in record for step in trace.steps):
        yield from (np.asarray(step.result.loss), *step.state.params.values(), *step.state.buffers.values())


def _everything(record: Record) -> Iterator[Array]:
    yield from _results(record)
    for step in (step for trace in record for step in trace.steps):
        result, state = step.result, step.resumed or step.state
        yield from (np.array(list(state.counters.values())), *state.averages.values())
        for arrays in (result.grads, result.input_grads, result.left_grads or {}, *state.slots.values()):
            yield from arrays.values()
