"""Does a resumed run go on exactly as one that never stopped?"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from conformance import frameworks
from conformance.errors import InputError, require_arguments
from conformance.frameworks import random_state
from conformance.results.check import CheckResult
from conformance.tensors.arrays import loaded
from conformance.weights.resume.histories import Controls, History, compare_histories, differs
from conformance.weights.resume.idle_parts import idle_schedulers, not_put_back, why_untested
from conformance.weights.resume.run_state import RunState, fingerprint_output, fingerprint_run, unseen
from conformance.weights.resume.shared_guard import guarded
from conformance.weights.resume.shared_objects import shared_between

Run = TypeVar("Run")


def verify_resume(
    *,
    build: Callable[[], Run],
    step: Callable[[Run, int], object],
    save: Callable[[Run, Path], object],
    load: Callable[[Run, Path], object],
    steps: int = 3,
) -> CheckResult:
    """Holds when a run that is saved and loaded goes on exactly as one that never stopped.

    It trains, saves and trains on. Then it builds anew, loads, and trains the later steps again.

    Args:
        build: Makes a new run: a dict, tuple or object that holds the model, the optimizer and the rest.
        step: `step(run, index)` trains the run in place on batch `index`, and may return the loss.
        save: `save(run, path)` makes a file or a folder at `path`.
        load: `load(run, path)` restores a new run from it, in place.
        steps: How many steps to take before the save, and again after it. At least 2.
    """
    if steps < 2:
        raise InputError(f"steps is {steps}; lost optimizer state shows in the loss only on the second step")
    require_arguments("build", build)
    require_arguments("step", step, "run", "index")
    require_arguments("save", save, "run", "path")
    require_arguments("load", load, "run", "path")
    with ExitStack() as stack:
        stack.enter_context(random_state.preserved())
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="conformance-"))
        loop = _UserLoop(step, save, load, Path(folder) / "checkpoint", steps)
        other = build()
        first_seeds = random_state.get_states()
        run = build()
        put_back = stack.enter_context(guarded(shared_between(other, run)))
        del other  # here and below: a device may not have room for two runs and their optimizers' state
        original, hidden = loop.run_through(run), unseen(run)
        del run
        put_back()
        built, saved = original.built, original.at_checkpoint
        if schedulers := idle_schedulers(built, saved):
            with random_state.preserved():
                schedulers = loop.probe(build(), schedulers, saved)
            put_back()
        untested = why_untested(built, saved, original.later[2 * steps], schedulers)
        second_seeds = random_state.get_states()
        resumed = loop.resume(run := build())
        controls = None
        # In a process group every rank has to take the same steps, whatever it has found.
        if differs(original, resumed) or (loaded("torch") and frameworks.torch.training.is_distributed()):
            reloaded = loop.reload(run)
            del run
            put_back()
            random_state.set_states(second_seeds)
            repeated = loop.resume(build())
            put_back()
            random_state.set_states(first_seeds)
            controls = Controls(fingerprint_run(build()), repeated, reloaded)
    return compare_histories(original, resumed, controls, hidden, untested)


@dataclass(frozen=True)
class _UserLoop(Generic[Run]):
    step: Callable[[Run, int], object]
    save: Callable[[Run, Path], object]
    load: Callable[[Run, Path], object]
    path: Path
    steps: int

    def run_through(self, run: Run) -> History:
        built = fingerprint_run(run)
        for index in range(self.steps):
            self.step(run, index)
        saved = fingerprint_run(run)
        self.save(run, self.path)
        after_save = fingerprint_run(run)
        loaders = (
            frameworks.torch.generators.watching_loaders() if loaded("torch") else nullcontext(set[str]())
        )
        with loaders as drawn_in_vain:
            later = self._train_on(run)
        return History(built, saved, later, after_save, drawn_in_vain)

    def resume(self, run: Run) -> History:
        built = fingerprint_run(run)
        self.load(run, self.path)
        return History(built, fingerprint_run(run), self._train_on(run))

    def reload(self, used: Run) -> History | None:
        try:
            return self.resume(used)
        except Exception:  # `load` need only work on a new run, and this one's data may be spent
            return None

    def probe(self, run: Run, schedulers: list[str], saved: RunState) -> list[str]:
        return not_put_back(schedulers, run, lambda: self.load(run, self.path), saved)

    def _train_on(self, run: Run) -> dict[int, RunState]:
        return {
            index + 1: fingerprint_output(self.step(run, index)) | fingerprint_run(run)
            for index in range(self.steps, 2 * self.steps)
        }
