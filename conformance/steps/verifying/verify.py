"""`conformance.verify_step`"""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from conformance import frameworks
from conformance.errors import InputError, unknown
from conformance.frameworks import random_state
from conformance.frameworks.trial import CannotRun
from conformance.results.check import CheckResult
from conformance.results.finding import STAGES
from conformance.steps.draft import Draft, conclude
from conformance.steps.recording.settings import stated
from conformance.steps.verifying import (
    arithmetic,
    clipping,
    derivative,
    order,
    parameters,
    rows,
    tokens,
    updates,
)
from conformance.steps.verifying.bench import Bench, by_design, wrong
from conformance.steps.verifying.loops import loop_of
from conformance.steps.verifying.progress import Progress
from conformance.tensors.tensor import retain_freed_chunks
from conformance.weights.resume.shared_guard import guarded
from conformance.weights.resume.shared_objects import shared_between


class _Check(NamedTuple):
    run: Callable[[Bench, Draft], None]
    subject: str
    always_applies: bool = True  # so that a step that it cannot be run on is no pass


# A fault shows in later checks too, so the first that fails ends the run, and has the best name for it.
CHECKS = {
    "finite": _Check(arithmetic.finite, "that the loss and the gradients are finite"),
    "repeat": _Check(arithmetic.repeat, "a repeat of the step"),
    "compile": _Check(arithmetic.compiled, "compiled against eager code"),
    "order": _Check(order.order, "the order of the step's parts"),
    "checkpointing": _Check(arithmetic.checkpointed, "activation checkpointing"),
    "kernels": _Check(arithmetic.kernels, "each kernel against float64"),
    "derivative": _Check(derivative.derivative, "the derivative"),
    "precision": _Check(arithmetic.precision, "the step against float64, and dead modules"),
    "parameters": _Check(parameters.parameters, "which parameters train"),
    "clip": _Check(clipping.clipping, "the clip and the loss scale"),
    "update": _Check(updates.updates, "the update"),
    "schedule": _Check(order.schedule, "the schedule"),
    "split": _Check(rows.split, "the split into micro-batches", always_applies=False),
    "rows": _Check(rows.rows, "the order of rows", always_applies=False),
    "causal": _Check(tokens.causal, "that a token sees no later one", always_applies=False),
    "packing": _Check(tokens.packing, "packed sequences", always_applies=False),
    "padding": _Check(tokens.padding, "padding", always_applies=False),
}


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
    deliberate: Iterable[str] = (),
) -> CheckResult:
    """Is this PyTorch training step right? It needs no second implementation, and no tolerance.

    It builds the run and takes the step some twenty times: as it is, in float64, with noise, and on altered
    batches. Give either `build`, `step` and `batches`, or a trainer.

    Args:
        trainer: A Hugging Face or Lightning `Trainer`. Copies of it are trained.
        build: Makes a new run: a dict, tuple or object that holds the model, the optimizer and the rest.
        step: `step(run, batch)` takes one optimizer step in place, and returns the loss.
        batches: The first three are used. A trainer's own are the default.
        model: The `LightningModule`, for a Lightning trainer.
        settings: What should take effect, as for `record`: `{"clip_norm": 1.0}`, or a schedule.
        deliberate: What is by design, as a failure's note spells it: a surrogate gradient, a parameter,
            or a check that does not apply.
    """
    deliberate = tuple(deliberate) if isinstance(deliberate, list | tuple | set) else (None,)
    if not all(isinstance(name, str) for name in deliberate):
        raise InputError('deliberate takes a list of names, as in deliberate=["quantizer"]')
    retain_freed_chunks()
    with ExitStack() as stack:
        stack.enter_context(random_state.preserved())
        loop, own = loop_of(trainer, build, step, batches, model)
        settings = _merged(loop.settings, settings)
        declared = tuple(name for name in deliberate if name not in CHECKS)
        runner = frameworks.torch.runner.Runner(loop, own, declared)
        stack.callback(runner.close)
        with runner.sparing():
            run = loop.build()
            shared = shared_between(loop.build(), run) if own else []
        runner.meet(run, {id(each.value) for each in shared})
        del run
        stack.enter_context(guarded(shared))
        runner.scale_by(stated(settings, runner.params, 0).loss_scale)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="conformance-")))
        progress = Progress(len(CHECKS), is_shown=runner.is_first_rank())
        draft = _run_checks(Bench(runner, settings, declared, scratch, progress.tick), deliberate, progress)
    return conclude(draft, "step")


def _merged(own: Mapping[str, Any], given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"settings: expected a mapping, not {type(given).__name__}")
    return given if given and any(key.startswith("clip_") for key in given) else {**own, **(given or {})}


def _run_checks(bench: Bench, deliberate: tuple[str, ...], progress: Progress) -> Draft:
    whole = Draft()
    for number, (name, check) in enumerate(CHECKS.items(), start=1):
        if name in deliberate:
            whole.untested.append(f"{check.subject}, as declared")
            continue
        progress.begin(number, name)
        draft = Draft()
        try:
            check.run(bench, draft)
        except CannotRun as obstacle:
            draft.untested.append(f"{check.subject}: {obstacle}")
            if check.always_applies:
                advice = (
                    "check a smaller configuration of the model"
                    if "too large" in str(obstacle)
                    else by_design(name)
                )
                draft.doubt("gradient", name, str(obstacle), advice)
        drafts = bench.runner.gathered(draft)
        _add(whole, next((each for each in drafts if wrong(each.rows)), drafts[0]), name)
        if wrong(whole.rows):
            whole.untested = [f"the checks that come later: {', '.join(list(CHECKS)[number:])}"][
                : len(CHECKS) - number
            ]
            return whole
    for name in (x for x in bench.deliberate if x not in bench.used):
        known = (
            *CHECKS,
            "loss",
            *bench.runner.params,
            *bench.runner.modules,
            *bench.training.history.schedulers,
        )
        if (name not in known and not any(map(bench.declares, known))) or name not in (*known, *bench.used):
            raise InputError(f"deliberate: {unknown('name', name, known)}")
    whole.untested.append("other batches, later steps, and whether this loss is the one that you meant")
    return whole


def _add(whole: Draft, draft: Draft, check: str) -> None:
    stage = next((each for each in STAGES if draft.has("differs", each)), "")
    whole.rows += [replace(row, group=check) for row in draft.rows]
    whole.causes += [(stage, cause) for _, cause in draft.causes]
    whole.advice += draft.advice
    whole.untested += draft.untested
    whole.notes += draft.notes
    whole.layer = draft.layer
