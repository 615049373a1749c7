"""Does a resumed run go on exactly as one that never stopped?"""

import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from conformance import frameworks
from conformance.errors import InputError, require_arguments, unknown
from conformance.frameworks import random_state, resumable, trainers
from conformance.frameworks.resumable import EPOCH_END, MID_EPOCH, START, Checkpoint, Place, Resumable
from conformance.results.check import CheckResult
from conformance.weights.resume.run_state import RunState
from conformance.weights.resume.shared_guard import guarded
from conformance.weights.resume.shared_objects import shared_between
from conformance.weights.resume.trial import Trial, must_keep_pace

Run = TypeVar("Run")

_KINDS = (START, MID_EPOCH, EPOCH_END)


def verify_resume(
    trainer: object = None,
    /,
    *,
    build: Callable[[], Run] | None = None,
    step: Callable[[Run, int], object] | None = None,
    save: Callable[[Run, Path], object] | None = None,
    load: Callable[[Run, Path], object] | None = None,
    batches: Any = None,
    model: object = None,
    steps: int = 3,
    skip: Collection[str] = (),
) -> CheckResult:
    """Holds when a run that is saved and loaded goes on exactly as one that never saved or stopped.

    It trains, saves and trains on. Then it builds anew, loads, and trains the later steps again. Give either
    `build`, `step`, `save` and `load`, or a trainer.

    Args:
        trainer: A Hugging Face or Lightning `Trainer`. Copies of it are trained, saved and resumed.
        build: Makes a new run: a dict, tuple or object that holds the model, the optimizer and the rest.
        step: `step(run, index)` trains the run in place on batch `index`, and may return the loss.
        save: `save(run, path)` makes a file or a folder at `path`.
        load: `load(run, path)` restores a new run from it, in place.
        batches: For a trainer: a loader, a list of micro-batches or a data module, in place of its own.
        model: The `LightningModule`, for a Lightning trainer.
        steps: How many steps to take before the save, and again after it. At least 2.
        skip: Checkpoints that you never take: any of "step 0", "mid-epoch" and "epoch end".
    """
    if not isinstance(steps, int) or steps < 2:
        raise InputError(
            f"steps is {steps!r}; lost optimizer state shows in the loss only on the second step"
        )
    if not (isinstance(skip, list | tuple | set) and all(isinstance(kind, str) for kind in skip)):
        raise InputError('skip takes a list of names, as in skip=["step 0"]')
    if strange := [kind for kind in skip if kind not in _KINDS]:
        raise unknown("checkpoint", strange[0], _KINDS)
    functions = {"build": build, "step": step, "save": save, "load": load}
    with ExitStack() as stack:
        stack.enter_context(random_state.preserved())
        loop = _resumable_of(trainer, functions, batches, model, steps)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="conformance-")))
        shared = [] if loop.is_trainer else shared_between(loop.build(), loop.build())
        seeds, put_back = random_state.get_states(), stack.enter_context(guarded(shared))
        results: dict[Place, CheckResult] = {}
        taken: dict[Checkpoint, RunState] = {}
        for place in (place for place in loop.places if place.kind not in skip):
            if any(each.status == "fail" for each in results.values()) and not must_keep_pace():
                break
            # Each in a folder of its own, since a save may clear out or count what lies beside its path.
            (path := folder / str(place.step) / "checkpoint").parent.mkdir()
            trial = Trial(loop, Checkpoint(place.step, path), steps, seeds, put_back, taken)
            if (result := trial.result()) is not None:
                results[place] = result
    return _summary(loop, results, [kind for kind in _KINDS if kind in skip])


def _resumable_of(
    trainer: object, functions: dict[str, Any], batches: Any, model: object, steps: int
) -> Resumable:
    given = [function is not None for function in functions.values()]
    library = None if any(given) else trainers.library_of(trainer)
    if library == "transformers" and model is None:
        return frameworks.hf_resume.resumable_of(trainer, batches, steps)
    if library == "lightning":
        return frameworks.lightning_resume.resumable_of(trainer, model, batches, steps)
    if not all(given) or any(each is not None for each in (trainer, batches, model)):
        raise InputError(
            "verify_resume takes build=, step=, save= and load=; "
            "or a Hugging Face Trainer; or a Lightning Trainer and model="
        )
    arguments = {"build": (), "step": ("run", "index"), "save": ("run", "path"), "load": ("run", "path")}
    for name, function in functions.items():
        require_arguments(name, function, *arguments[name])
    return resumable.from_functions(**functions, steps=steps)


def _matching(table: Mapping[str, str], diagnosis: tuple[str, ...]) -> list[str]:
    return [text for pattern, text in table.items() if re.search(pattern, "\n".join(diagnosis))]


def _summary(loop: Resumable, results: dict[Place, CheckResult], skipped: list[str]) -> CheckResult:
    """The first failure, or else the first doubt, or else the first checkpoint's pass."""
    if not any(place.step for place in results):
        raise InputError(
            "the training takes no step after a checkpoint; train for longer, lower steps or skip less"
        )
    place = min(results, key=lambda place: ("fail", "inconclusive", "pass").index(results[place].status))
    result = results[place]
    diagnosis = result.diagnosis
    if diagnosis and place.kind:
        diagnosis = (f"{diagnosis[0]} (with a checkpoint at {place})", *diagnosis[1:])
    diagnosis += tuple(_matching(loop.settings, diagnosis))
    advice = _matching(loop.remedies, diagnosis)
    if diagnosis and place.kind == START:
        advice.append('if you never save before the first step, pass skip=["step 0"]')
    untested = [gap for each in results.values() for gap in each.untested]
    untested += (*loop.untested, *(f'checkpoints of the kind "{kind}", which you skip' for kind in skipped))
    return replace(result, diagnosis=diagnosis, advice=tuple(advice), untested=tuple(dict.fromkeys(untested)))
