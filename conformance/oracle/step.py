"""Whole steps, reported as a backend would report them."""

from collections.abc import Sequence

import numpy as np

from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.backward import backward
from conformance.oracle.loop import Tensors
from conformance.oracle.update import restored, update
from conformance.spec import Arrays, Batch, Case, State, StepResult
from conformance.spec.inputs import Inputs
from conformance.spec.record import Record, Step, Trace


@np.errstate(all="ignore")  # injected infinities, and branches that `where` discards
def train_step(case: Case, states: Sequence[State], batch: Batch, arithmetic: Arithmetic) -> list[Step]:
    """One step on one data-parallel rank per state."""
    steps = []
    for rank, seen in enumerate(backward(case, states, batch, arithmetic)):
        new = update(case, states[rank], seen.grads, batch, arithmetic, rank)
        result = StepResult(
            loss=float(seen.loss.numpy()),
            output=seen.output.numpy(),
            input_grads=_arrays(seen.input_grads),
            grads=_arrays(seen.grads),
            handed_grads=_arrays(new.handed_grads),
            left_grads=_arrays(new.left_grads),
            masks=seen.masks,
            device="cpu",
            shard=(rank, len(states)),
        )
        slots = {param: _arrays(held) for param, held in new.slots.items() if held}
        params, buffers, averages = map(_arrays, (new.params, seen.buffers, new.averages))
        steps.append(Step(result, State(params, buffers, slots, new.counters, averages=averages)))
    return steps


def simulate(case: Case, inputs: Inputs, arithmetic: Arithmetic, ranks: int = 1) -> Record:
    states, history = [inputs.state] * ranks, []
    for number, batch in enumerate(inputs.batches, start=1):
        steps = train_step(case, states, batch, arithmetic)
        if case.resume and case.resume.after_step == number:
            steps = [Step(step.result, step.state, restored(step.state)) for step in steps]
        history.append(steps)
        states = [step.resumed or step.state for step in steps]
    return tuple(Trace(inputs.state, steps) for steps in zip(*history, strict=True))


def _arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
