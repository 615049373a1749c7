"""Is each update its optimizer's formula, on the gradients that the optimizer got?"""

from pathlib import Path

from msgspec.structs import replace

from conformance.errors import InputError
from conformance.frameworks.param_groups import ParamGroup
from conformance.results.finding import Finding, stated
from conformance.results.text import some
from conformance.spec.record import prefixed
from conformance.steps.comparing.plan import Plan, plan_updates
from conformance.steps.comparing.update import replayed_updates
from conformance.steps.draft import Draft
from conformance.steps.recording.settings import UpdateSettings
from conformance.steps.recording.stored import FORMAT, RecordedStep, Recording, RecordingManifest, StepNotes
from conformance.steps.verifying.bench import Bench, by_design, wrong
from conformance.steps.verifying.witness import Stretch, Training
from conformance.tensors.values import equal, is_zero

_STATE_IT = 'state it, as in settings={"optimizer": "adamw", "lr": 1e-3}'


def updates(bench: Bench, draft: Draft) -> None:
    training = bench.training
    if bench.runner.is_functional and not _is_descent(bench, draft):
        return
    if not training.stretches:
        draft.doubt("update", "all", "no torch.optim.Optimizer takes the step", by_design("update"))
    for stretch in filter(lambda each: not _is_known(each), training.stretches):
        if bench.runner.is_functional:  # its arithmetic was held to float64 with the rest of the step
            draft.untested.append(f"that the update has the formula that you mean; {_STATE_IT}")
        else:
            advice = f"if its formula is a known one, {_STATE_IT}; or, {by_design('update')}"
            draft.doubt("update", stretch.optimizer, "its formula is not known", advice)
    rows, causes = _replayed(bench, training)
    draft.rows += rows
    if names := list(dict.fromkeys(row.tensor for row in wrong(rows))):
        wrong_formula = f"the update of {some(names)} is not the optimizer's formula"
        for cause in _own_causes(bench) or causes or [wrong_formula]:
            draft.blame(cause)
    elif draft.rows and training.stretches and not any(map(_moves, training.stretches)):
        cause = "no weight changes in any step: the learning rate stays zero, or rounding loses every update"
        draft.fail("update", ["all"], "unchanged", cause)
    elif stuck := _stuck(training):
        draft.notes.append(f"{some(stuck)} never changed: their updates are lost to rounding in 16 bits")
    if training.wrapped:
        draft.untested.append(f"what a wrapper of the optimizer does to {some(sorted(training.wrapped))}")


def _is_descent(bench: Bench, draft: Draft) -> bool:
    history = bench.training.history
    if history.is_gathering and "optimizer" in bench.settings:
        raise InputError("settings: an update that MultiSteps spreads over several steps cannot be stated")
    if names := [name for name in history.climbing if not (bench.declares("ascent") or bench.declares(name))]:
        hint = "is the learning rate or its sign missing, or does optax.masked pass their gradients on?"
        draft.fail("update", names, "climbs", f"the update moves {some(names)} up the gradient: {hint}")
        draft.notes.append(by_design("ascent") + ", as for an objective that is maximised")
    else:
        draft.rows.append(stated("update", "all", "agrees"))
    return not names


def _own_causes(bench: Bench) -> list[str]:
    """Those that no other formula would show."""
    history = bench.training.history
    if history.is_remade:
        return ["the optimizer is made anew in each step, and loses its state"]
    if history.doubled:
        return [f"the optimizer holds the memory of {some(sorted(history.doubled))} twice"]
    if options := " and ".join(f"{each}=True" for each in sorted(history.kernels)):
        rows, _ = _replayed(bench, bench.train(plain=True))
        if not any(bench.runner.gathered(bool(wrong(rows)))):
            return [f"the optimizer's kernel for {options} is wrong; without that option the update is right"]
    return []


def _is_known(stretch: Stretch) -> bool:
    return all((each.stated or each.read) is not None for each in stretch.updates)


def _replayed(bench: Bench, training: Training) -> tuple[list[Finding], list[str]]:
    rows, causes = [], []
    for stretch in filter(_is_known, training.stretches):
        bench.tick()
        stretch = stretch._replace(updates=[each for each in stretch.updates if each.grads])
        if not stretch.updates:
            continue
        due, read = [x.stated or x.read for x in stretch.updates], [x.read for x in stretch.updates]
        as_read = () if due == read else _plan(stretch, read).steps
        found, fitting = replayed_updates(_plan(stretch, due), as_read)
        rows += [replace(row, step=stretch.updates[(row.step or 1) - 1].step) for row in found]
        causes += fitting
    return rows, causes


def _plan(stretch: Stretch, groups: list[tuple[ParamGroup, ...] | None]) -> Plan:
    steps = tuple(
        RecordedStep(
            StepNotes(UpdateSettings(own) if own else None), x.before, x.after, prefixed("grad", x.grads)
        )
        for x, own in zip(stretch.updates, groups, strict=True)
    )
    manifest = RecordingManifest(FORMAT, "", params=tuple(stretch.updates[0].before))
    recording = Recording(Path(), manifest, steps, stretch.slots, {})
    return plan_updates(recording, recording, None)


def _moves(stretch: Stretch) -> bool:
    before, after = stretch.updates[0].before, stretch.updates[-1].after
    return not all(equal(before[name], after[name]) for name in after)


def _stuck(training: Training) -> list[str]:
    """In 16 bits only. In float32 that is the fate of a gradient that is all rounding."""
    return [
        name
        for first, last in ((each.updates[0], each.updates[-1]) for each in training.stretches)
        for name, grad in last.grads.items()
        if grad.dtype.itemsize < 4 and equal(first.before[name], last.after[name]) and not is_zero(grad)
    ]
