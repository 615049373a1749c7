"""Drives one trainer through one case. This is all that runs beside the framework."""

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from conformance.adapter import Adapter, Checkpoints, Ranks, Trainer, Unsupported
from conformance.spec import Case, State
from conformance.spec.inputs import Inputs
from conformance.spec.needs import unmet
from conformance.spec.record import Record, Step, Trace


@dataclass(frozen=True)
class Job:
    case: Case
    inputs: Inputs
    mode: str


class Lacking(Unsupported):
    """Its arguments are what the case needs beyond `Adapter.supports`."""

    def __str__(self) -> str:
        return f"the adapter does not support {', '.join(self.args)}"


def execute(adapter: Adapter, job: Job, device: str) -> Record:
    """The traces of the ranks in this process. All is copied, so shared memory cannot rewrite them."""
    case = job.case
    if lacks := unmet(case, adapter.supports):
        raise Lacking(*lacks)
    trainer = adapter.build(case, job.mode, device)
    trainer.set_state(copy.deepcopy(job.inputs.state))
    initial, history = _states(trainer), []
    for number, batch in enumerate(job.inputs.batches, start=1):
        result = trainer.train_step(copy.deepcopy(batch))
        results = copy.deepcopy(trainer.rank_results() if isinstance(trainer, Ranks) else [result])
        steps = [Step(*seen) for seen in zip(results, _states(trainer), strict=True)]
        if case.resume and case.resume.after_step == number:
            successor = adapter.build(replace(case, layout=case.resume.layout), job.mode, device)
            _hand_over(trainer, successor)
            trainer = successor
            steps = [
                Step(s.result, s.state, resumed) for s, resumed in zip(steps, _states(trainer), strict=True)
            ]
        history.append(steps)
    return tuple(map(Trace, initial, zip(*history, strict=True)))


def _states(trainer: Trainer) -> Sequence[State]:
    return copy.deepcopy(trainer.rank_states() if isinstance(trainer, Ranks) else [trainer.get_state()])


def _hand_over(trainer: Trainer, successor: Trainer) -> None:
    if not (isinstance(trainer, Checkpoints) and isinstance(successor, Checkpoints)):
        raise Unsupported("the adapter has no save and load")
    with tempfile.TemporaryDirectory() as folder:
        trainer.save(Path(folder))
        successor.load(Path(folder))
