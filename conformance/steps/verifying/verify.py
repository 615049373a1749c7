"""`conformance.verify_step`"""

import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.running import Lent
from conformance.results.check import CheckResult
from conformance.steps.by_layer import with_layers
from conformance.steps.draft import conclude
from conformance.steps.recording.settings import stated
from conformance.steps.verifying.anatomy import anatomy_of
from conformance.steps.verifying.bench import Bench
from conformance.steps.verifying.checks import CHECKS, run_checks
from conformance.steps.verifying.loops import loop_of, runner_for
from conformance.steps.verifying.progress import Progress
from conformance.tensors.tensor import retain_freed_chunks
from conformance.weights.resume.shared_guard import guarded
from conformance.weights.resume.shared_objects import shared_between


@np.errstate(all="ignore")  # what is not finite becomes a finding
def verify_step(
    trainer: object = None,
    /,
    *,
    build: Callable[[], Any] | None = None,
    step: Callable[[Any, Any], object] | None = None,
    batches: Iterable[Any] | None = None,
    model: object = None,
    settings: Mapping[str, Any] | None = None,
    deliberate: Collection[str] = (),
) -> CheckResult:
    """Is this PyTorch or JAX training step right? It needs no second implementation, and no tolerance.

    It builds the run and takes the step many times: as it is, in float64, with noise, and on altered
    batches. Give either `build`, `step` and `batches`, or a trainer.

    Args:
        trainer: A Hugging Face or Lightning `Trainer`. Copies of it are trained.
        build: Makes a new run: a dict, tuple or object that holds the model, the optimizer and the rest.
        step: `step(run, batch)` takes one optimizer step in place, and returns the loss. With JAX the
            run is a dict, and it assigns to its keys.
        batches: The first three are used. A trainer's own are the default.
        model: The `LightningModule`, for a Lightning trainer.
        settings: What should take effect, as for `record`: `{"clip_norm": 1.0}`, or a schedule.
        deliberate: What is by design, as a failure's note spells it: a surrogate gradient, a parameter,
            or a check that does not apply.
    """
    if not (isinstance(deliberate, list | tuple | set) and all(isinstance(x, str) for x in deliberate)):
        raise InputError('deliberate takes a list of names, as in deliberate=["quantizer"]')
    retain_freed_chunks()
    with ExitStack() as stack:
        stack.enter_context(random_state.preserved())
        loop, own = loop_of(trainer, build, step, batches, model)
        settings = _merged(loop.settings, settings)
        with (lent := Lent(own)).sparing():
            twin, run = loop.build(), loop.build()
            shared = shared_between(twin, run) if own else []
        runner = runner_for(run, loop, lent)
        stack.callback(runner.close)
        stack.enter_context(guarded(shared))
        runner.meet(run, twin, {id(each.value) for each in shared})
        del run, twin
        declared = (*(name for name in deliberate if name not in CHECKS), *runner.surrogates)
        runner.declare(declared, stated(settings, runner.params, 0).loss_scale)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="conformance-")))
        progress = Progress(len(CHECKS), is_shown=runner.is_first_rank)
        bench = Bench(runner, settings, declared, scratch, progress.tick)
        draft = run_checks(bench, deliberate, progress)
        anatomy = anatomy_of(bench, draft.rows)
    return with_layers(conclude(draft, "step"), draft, anatomy)


def _merged(own: Mapping[str, Any], given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"settings: expected a mapping, not {type(given).__name__}")
    return given if given and any(key.startswith("clip_") for key in given) else {**own, **(given or {})}
