"""The checks of a step, in the order in which they are run."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec.structs import replace

from conformance.errors import InputError, unknown
from conformance.frameworks.trial import CannotRun
from conformance.results.text import some
from conformance.steps.draft import Draft
from conformance.steps.verifying import (
    arithmetic,
    carried,
    clipping,
    derivative,
    order,
    padding,
    parameters,
    rows,
    schedules,
    sight,
    splits,
    updates,
)
from conformance.steps.verifying.anatomy import anatomy_of
from conformance.steps.verifying.bench import Bench, TooLarge, by_design, wrong
from conformance.steps.verifying.progress import Progress


class _Check(NamedTuple):
    run: Callable[[Bench, Draft], None]
    subject: str
    always_applies: bool = True  # so that a step that it cannot be run on is no pass


# A fault shows in later checks too, so the first that fails ends the run, and has the best name for it.
CHECKS = {
    "finite": _Check(arithmetic.finite, "that the loss and the gradients are finite"),
    "repeat": _Check(arithmetic.repeat, "a repeat of the step"),
    "state": _Check(carried.carried, "what one step carries over to the next"),
    "compile": _Check(arithmetic.compiled, "compiled against eager code"),
    "order": _Check(order.order, "the order of the step's parts"),
    "checkpointing": _Check(arithmetic.checkpointed, "activation checkpointing"),
    "kernels": _Check(arithmetic.kernels, "each kernel against float64"),
    "derivative": _Check(derivative.derivative, "the derivative"),
    "precision": _Check(arithmetic.precision, "the step against float64, and dead modules"),
    "parameters": _Check(parameters.parameters, "which parameters train"),
    "clip": _Check(clipping.clipping, "the clip and the loss scale"),
    "update": _Check(updates.updates, "the update"),
    "schedule": _Check(schedules.schedule, "the schedule"),
    "split": _Check(splits.split, "the split into micro-batches", always_applies=False),
    "rows": _Check(rows.rows, "the order of rows", always_applies=False),
    "causal": _Check(sight.causal, "that a token sees no later one", always_applies=False),
    "packing": _Check(sight.packing, "packed sequences", always_applies=False),
    "padding": _Check(padding.padding, "padding", always_applies=False),
}


def run_checks(bench: Bench, skipped: Collection[str], progress: Progress) -> Draft:
    whole = Draft()
    if surrogates := bench.runner.surrogates:
        bench.used.update(surrogates)
        whole.notes.append(f"the library means these to have a surrogate gradient: {some(surrogates)}")
    for number, (name, check) in enumerate(CHECKS.items(), start=1):
        if name in skipped:
            whole.untested.append(f"{check.subject}, as declared")
            continue
        progress.begin(number, name)
        _add(whole, _of_all_ranks(bench, name), name)
        if wrong(whole.rows):
            if name == "kernels" and "precision" not in skipped:
                _follow_kernel(bench, whole)
            later = ", ".join(list(CHECKS)[number:])
            whole.untested = [f"the checks that come later: {later}"] if later else []
            return whole
    if any(row.group == "derivative" and row.ok for row in whole.rows):  # only it meets the operations' names
        _require_known_declarations(bench)
    whole.untested.append("other batches, later steps, and whether this loss is the one that you meant")
    return whole


def _of_all_ranks(bench: Bench, name: str) -> Draft:
    drafts = bench.runner.gathered(_attempt(bench, name))
    return next((each for each in drafts if wrong(each.rows)), drafts[0])


def _follow_kernel(bench: Bench, whole: Draft) -> None:
    """A kernel knows no layer. If only backward ones are wrong, float64 shows which gradients they spoil."""
    if all(row.stage == "gradient" for row in wrong(whole.rows)):
        rows, owners = _of_all_ranks(bench, "precision").rows, anatomy_of(bench, []).owners
        for row in (each for each in rows if each.stage == "gradient"):
            whole.points += [(layer, replace(row, group="precision")) for layer in owners.get(row.tensor, ())]


def _attempt(bench: Bench, name: str) -> Draft:
    check, draft = CHECKS[name], Draft()
    try:
        check.run(bench, draft)
    except CannotRun as obstacle:
        draft.untested.append(f"{check.subject}: {obstacle}")
        if check.always_applies:
            is_large = isinstance(obstacle, TooLarge)
            advice = (
                "check the same step with fewer layers, or smaller batches" if is_large else by_design(name)
            )
            draft.doubt("gradient", name, str(obstacle), advice)
    return draft


def _add(whole: Draft, draft: Draft, check: str) -> None:
    whole.rows += [replace(row, group=check) for row in draft.rows]
    whole.causes += draft.causes
    whole.advice += draft.advice
    whole.untested += draft.untested
    whole.notes += draft.notes
    whole.layer = draft.layer
    whole.points += [(layer, replace(point, group=check)) for layer, point in draft.points]
    whole.joined |= draft.joined


def _require_known_declarations(bench: Bench) -> None:
    history = bench.training.history
    stepping = (*history.schedulers, *(each.name for each in history.events if each.name))
    known = ("loss", "ascent", *bench.runner.params, *bench.runner.modules, *stepping)
    for name in known:
        bench.declares(name)
    for name in (each for each in bench.deliberate if each not in bench.used):
        raise InputError(f"deliberate: {unknown('name', name, (*CHECKS, *known))}")
