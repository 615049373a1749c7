"""Does a resumed run go on exactly as one that never stopped?"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from conformance.errors import InputError
from conformance.spec.finding import Status
from conformance.weights import random_state
from conformance.weights.contents import some
from conformance.weights.result import Row, State, Verification, grouped
from conformance.weights.run_state import (
    RANDOM,
    RunState,
    Value,
    fingerprint_output,
    fingerprint_run,
    mutable_parts,
    unseen,
)

Run = TypeVar("Run")


def verify_resume(
    *,
    build: Callable[[], Run],
    step: Callable[[Run, int], object],
    save: Callable[[Run, Path], object],
    load: Callable[[Run, Path], object],
    steps: int = 3,
) -> Verification:
    """Trains, saves and trains on; then builds anew, loads, and trains the same steps again.

    `build()` makes a new run: a dict, tuple or object that holds the model, the optimizer and the rest.
    `step(run, index)` trains it in place on batch `index`, and may return the loss. `save(run, path)`
    makes a file or folder at `path`, and `load(run, path)` restores from it in place. There are
    `steps` steps before the save, and as many after.
    """
    if steps < 2:
        raise InputError(f"steps is {steps}; lost optimizer state shows in the loss only on the second step")
    with random_state.preserved(), tempfile.TemporaryDirectory(prefix="conformance-") as folder:
        trial = _Trial(build, step, save, load, Path(folder) / "checkpoint", steps)
        original = trial.run_through()
        seeds = random_state.get_states()
        resumed = trial.resume()

        def repeats() -> bool:
            random_state.set_states(seeds)
            return trial.resume().later == resumed.later

        rows = [*_load_rows(original, resumed), *_step_rows(original, resumed)]
        status, causes = _judge(rows, original, repeats)
    notes = (f"cannot see inside {some(original.unseen, 8)}",) if original.unseen else ()
    return Verification(check="resume", status=status, diagnosis=tuple(causes), notes=notes, rows=tuple(rows))


@dataclass(frozen=True)
class _History:
    built: RunState
    at_checkpoint: RunState  # just before the save, or just after the load
    later: dict[int, RunState]  # after each further step, counted from 1
    unseen: list[str]


@dataclass(frozen=True)
class _Trial(Generic[Run]):
    build: Callable[[], Run]
    step: Callable[[Run, int], object]
    save: Callable[[Run, Path], object]
    load: Callable[[Run, Path], object]
    path: Path
    steps: int

    def run_through(self) -> _History:
        run = self._build_own()
        built = fingerprint_run(run)
        for index in range(self.steps):
            self.step(run, index)
        saved = fingerprint_run(run)
        self.save(run, self.path)
        return _History(built, saved, self._train_on(run), unseen(run))

    def resume(self) -> _History:
        run = self.build()
        built = fingerprint_run(run)
        self.load(run, self.path)
        return _History(built, fingerprint_run(run), self._train_on(run), [])

    def _train_on(self, run: Run) -> dict[int, RunState]:
        return {
            index + 1: fingerprint_output(self.step(run, index)) | fingerprint_run(run)
            for index in range(self.steps, 2 * self.steps)
        }

    def _build_own(self) -> Run:
        """If two builds give the same objects, they are the caller's, and no step may touch them."""
        first, second = self.build(), self.build()
        made_first = mutable_parts(first)
        shared = [name for key, name in mutable_parts(second).items() if key in made_first]
        if first is second or shared:
            raise InputError(
                f"build() returned the same {some(shared) or 'run'} twice; "
                "it must make everything in the run anew, so keep data outside it"
            )
        return second


def _load_rows(original: _History, resumed: _History) -> Iterator[Row]:
    for name, value in (original.at_checkpoint | resumed.at_checkpoint).items():
        saved, loaded = original.at_checkpoint.get(name), resumed.at_checkpoint.get(name)
        if value.part == RANDOM and saved != loaded and not _draws_differ(name, original, resumed):
            continue
        as_built = loaded == resumed.built.get(name)
        state: State = "lost" if saved != loaded else "no evidence" if as_built else "restored"
        cause = "left as built" if state == "lost" and as_built and loaded else ""
        yield _row(name, saved, loaded, state, cause=cause)


def _step_rows(original: _History, resumed: _History) -> Iterator[Row]:
    for number, wanted in original.later.items():
        got = resumed.later[number]
        for name, value in (wanted | got).items():
            if value.part != RANDOM or _draws_differ(name, original, resumed):
                state: State = "same" if wanted.get(name) == got.get(name) else "diverged"
                yield _row(name, wanted.get(name), got.get(name), state, step=number)


def _draws_differ(generator: str, original: _History, resumed: _History) -> bool:
    """A generator need not be saved if the steps never draw from it, or seed it themselves."""
    wanted, got = ([state.get(generator) for state in run.later.values()] for run in (original, resumed))
    return len(set(wanted)) > 1 and wanted != got


def _row(
    name: str, wanted: Value | None, got: Value | None, state: State, cause: str = "", step: int | None = None
) -> Row:
    message = ""
    if wanted is None or got is None:
        message = "only in the resumed run" if wanted is None else "absent from the resumed run"
    elif wanted.has_nan:
        state = "non-finite"
    elif wanted != got and wanted.shown:
        message = f"{got.shown}, should be {wanted.shown}"
    return Row(
        stage="load" if step is None else "step",
        tensor=name,
        ok=state in ("restored", "no evidence", "same"),
        state=state,
        group=next(value.part for value in (wanted, got) if value),
        cause=cause,
        message=message,
        step=step,
    )


def _judge(rows: list[Row], original: _History, repeats: Callable[[], bool]) -> tuple[Status, list[str]]:
    if lost := grouped(row for row in rows if row.state == "lost"):
        return "fail", [f"lost {part}: {some(row.tensor for row in each)}" for part, each in lost.items()]
    if broken := dict.fromkeys(row.tensor for row in rows if row.state == "non-finite"):
        return "fail", [f"NaN in the run that never stopped: {some(broken)}"]
    if diverged := [row.step for row in rows if row.state == "diverged"]:
        seen = f"all that can be seen was restored, but step {diverged[0]} differs"
        if repeats():
            return "fail", [f"lost hidden state: {seen}", "look for a data position, a counter or a cache"]
        return "inconclusive", [f"no evidence: {seen}", "so do two resumed runs; make the step deterministic"]
    last = original.later[max(original.later)]
    if not any(
        value.can_train and value not in (original.built.get(name), last.get(name))
        for name, value in original.at_checkpoint.items()
    ):
        return "inconclusive", ["no evidence: the steps changed no tensor; step must update the run in place"]
    return "pass", []
