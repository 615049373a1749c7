"""Drives one trainer through one case. This is all that runs beside the framework."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from conformance.adapter import Adapter, Checkpoints, Ranks, Trainer, Unsupported
from conformance.runner.workers.contract import ContractGuard
from conformance.spec import Case, State, StepResult
from conformance.spec.inputs import Inputs
from conformance.spec.needs import unmet
from conformance.spec.record import Record, Step, Trace, in_sequence


@dataclasses.dataclass(frozen=True)
class Job:
    case: Case
    inputs: Inputs
    mode: str

    def first_steps(self, count: int) -> "Job":
        return Job(
            self.case, dataclasses.replace(self.inputs, batches=self.inputs.batches[:count]), self.mode
        )


class UnsupportedFeatures(Unsupported):
    """Its arguments are what the case needs beyond `Adapter.supports`."""

    def __str__(self) -> str:
        return f"the adapter does not support {', '.join(self.args)}"


def execute(adapter: Adapter, job: Job, device: str) -> Record:
    """The traces of the ranks in this process."""
    return in_sequence(list(each_step(adapter, job, device)))


def each_step(adapter: Adapter, job: Job, device: str) -> Iterator[Record]:
    case, guard = job.case, ContractGuard()
    if missing := unmet(case, adapter.supports):
        raise UnsupportedFeatures(*missing)
    trainer = adapter.build(case, job.mode, device)
    trainer.set_state(guard.give(job.inputs.state, "set_state"))
    initial = _states(trainer, guard)
    for number, batch in enumerate(job.inputs.batches, start=1):
        result = trainer.train_step(guard.give(batch, "train_step"))
        guard.inspect()
        returned = trainer.rank_results() if isinstance(trainer, Ranks) else [result]
        results = [guard.take(each, "train_step", StepResult) for each in returned]
        steps = [Step(*seen) for seen in zip(results, _states(trainer, guard), strict=True)]
        if case.resume and case.resume.after_step == number:
            trainer = _resumed(
                trainer, partial(adapter.build, replace(case, layout=case.resume.layout), job.mode, device)
            )
            resumed = _states(trainer, guard)
            steps = [Step(s.result, s.state, state) for s, state in zip(steps, resumed, strict=True)]
        yield tuple(Trace(state, (step,)) for state, step in zip(initial, steps, strict=True))


def _states(trainer: Trainer, guard: ContractGuard) -> list[State]:
    states = trainer.rank_states() if isinstance(trainer, Ranks) else [trainer.get_state()]
    return [guard.take(state, "get_state", State) for state in states]


def _resumed(trainer: Trainer, build: Callable[[], Trainer]) -> Trainer:
    if not isinstance(trainer, Checkpoints):
        raise Unsupported("the adapter has no save and load")
    with tempfile.TemporaryDirectory() as folder:
        trainer.save(Path(folder))  # first, since building may seed a generator that the two share
        successor = build()
        assert isinstance(successor, Checkpoints)
        successor.load(Path(folder))
    return successor
