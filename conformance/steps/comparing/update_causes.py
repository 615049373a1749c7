"""Names the fault, or the setting, under which recorded updates would have been right."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import tee
from typing import Any

import msgspec
import numpy as np

from conformance.diagnosis.search import Knob, Suspect, diagnose, fitted, float_arguments, named
from conformance.errors import InputError
from conformance.faults import FAULTS
from conformance.frameworks.param_groups import ParamGroup
from conformance.judge.elements import ByElement
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.formula import replacing
from conformance.results.finding import LIMIT
from conformance.results.text import some
from conformance.spec import Array, ClipNorm, Optimizer, features
from conformance.spec.precision import SINGLE
from conformance.steps.comparing.plan import StepPlan
from conformance.steps.comparing.replay import Key, clip_factors
from conformance.steps.comparing.update_check import UpdateCheck, failing, misfit

_PROBES = 3  # the worst tensors, on which a suspect is tried before it is tried on all


def update_causes(
    check: UpdateCheck, comparisons: dict[Key, ByElement], own: Sequence[StepPlan] = ()
) -> list[str]:
    """Causes that explain every tensor come before those that explain only the wrong ones.

    `own` are the settings that the recording itself has, where they are known.
    """
    wrong = failing(comparisons)
    probes = wrong[:_PROBES]
    symptoms = {key: each for key, each in comparisons.items() if key[0] in probes}

    def fits(suspect: UpdateCheck) -> bool:
        probed = suspect.only(probes)
        if misfit(probed.judged(symptoms)) > misfit(symptoms) / 2:  # cheap, unlike the ensemble
            return False
        return not (failing(probed.judged()) or failing(suspect.only(wrong).judged()))

    # A term that the reference lacks brings rounding of its own, such as a float32 schedule's, which in
    # float64 may be far above σ. This only steers the fit: what it finds is judged by the full bound.
    scales = {key: each.scale + LIMIT * SINGLE * np.abs(each.error) for key, each in symptoms.items()}

    def scores(suspect: UpdateCheck) -> Array:
        found = suspect.only(probes).judged(symptoms)
        return np.concatenate([(each.error / scales[key]).ravel() for key, each in found.items()])

    rounds = _faults(check, probes), fitted(_knobs(check, probes), scores), _as_recorded(check, own)
    fitting, again = tee([each for each in suspects if fits(each[1])] for suspects in rounds)
    right = {track.name for track in check.tracks}.difference(wrong)
    return diagnose(fitting, lambda suspect: not failing(suspect.only(right).judged())) or [
        f"{cause}, in {some(wrong)}" for cause, _ in next(filter(None, again), [])
    ]


def _faults(check: UpdateCheck, probes: list[str]) -> Iterator[Suspect[UpdateCheck]]:
    steps = check.steps
    with replacing({}) as used:
        check.only(probes if _optimizers(steps, probes) else ()).judged({})
        for step in steps:
            clip_factors(step, Arithmetic())
    clips = [step.clip for step in steps if step.clip] if _may_clip_wrongly(steps) else []
    specs = {*_optimizers(steps, probes), *clips}
    present = frozenset().union(*map(features, specs))
    for fault in FAULTS.values():
        if fault not in check.faults and any(fault.touches(each, present, used) for each in specs):
            yield named(fault.name), check.under(fault)
    # In the catalogue these change a whole case, which a recording does not have.
    if clips:
        yield (named("no-clipping"), replace(check, steps=[replace(step, clip=None) for step in steps]))
    if any(_rates(step) != _rates(steps[0]) for step in steps):
        for name, rate in (("schedule-ignored", _base_rate), ("schedule-one-ahead", _next_rate)):
            changed = [_regrouped(step, rate(steps, index)) for index, step in enumerate(steps)]
            if name == "schedule-one-ahead":  # the rate after the last step is not known
                changed.pop()
            yield named(name), replace(check, steps=changed)
        stuck = [_regrouped(step, _rate_of(steps[0])) for step in steps]
        text = "the rate stays that of the first step: is the scheduler's step() missing?"
        yield text, replace(check, steps=stuck)


def _as_recorded(check: UpdateCheck, own: Sequence[StepPlan]) -> Iterator[Suspect[UpdateCheck]]:
    """Several settings at once, or another schedule, which no one fit finds."""
    changes: dict[str, str] = {}
    for number, (due, found) in enumerate(zip(check.steps, own, strict=False), start=1):
        for name in filter(found.groups.__contains__, due.groups):
            right, used = due.groups[name].optimizer, found.groups[name].optimizer
            if (kind := type(used).__name__) != type(right).__name__:
                changes.setdefault(kind, f"the optimizer is {kind} instead of {type(right).__name__}")
                continue
            for field, value in msgspec.structs.asdict(used).items():
                if value != (was := getattr(right, field)):
                    when = f" at step {number}" if number > 1 else ""
                    changes.setdefault(field, f"{kind}.{field} is {value:g} instead of {was:g}{when}")
    if changes and len(own) >= len(check.steps):
        steps = [replace(due, groups=found.groups) for due, found in zip(check.steps, own, strict=False)]
        yield "; ".join(changes.values()), replace(check, steps=steps)


def _knobs(check: UpdateCheck, probes: list[str]) -> Iterator[Knob[UpdateCheck]]:
    def argument(kind: type, field: str, right: float) -> Knob[UpdateCheck]:
        def turned(value: float) -> UpdateCheck:
            def change(_: str, group: ParamGroup) -> dict[str, Any]:
                was = getattr(group.optimizer, field, None)
                if field == "lr":  # the whole schedule
                    return {"lr": group.optimizer.lr * value / right}
                return {field: value} if was == right else {}

            return replace(check, steps=[_regrouped(step, change) for step in check.steps])

        return Knob(f"{kind.__name__}.{field}", right, right, turned)

    def clipped(limit: float) -> UpdateCheck:
        clip = ClipNorm(limit) if 0 < limit < 1e38 else None
        return replace(check, steps=[replace(step, clip=clip) for step in check.steps])

    found: dict[tuple[type, str], float] = {}
    for kind, field, value in float_arguments(_optimizers(check.steps, probes)):
        if value or field != "lr":
            found.setdefault((kind, field), value)
    yield from (argument(kind, field, right) for (kind, field), right in found.items())

    first = check.steps[0]
    right = first.clip.limit if isinstance(first.clip, ClipNorm) else None
    length = math.hypot(*first.norms.values())
    if (first.clip is None or right) and _may_clip_wrongly(check.steps):
        yield Knob("clip_norm", right, length * min(first.handed or first.due_factor, 0.99), clipped)


def _may_clip_wrongly(steps: Sequence[StepPlan]) -> bool:
    """Not where it was seen to be right. To Adam, another clip is much like another eps."""
    return not all(step.handed is not None and step.handed_rightly for step in steps)


def _optimizers(steps: Sequence[StepPlan], names: list[str]) -> list[Optimizer]:
    """Those under suspicion. Where the clip was seen to be wrong, an eps that would mimic it is not."""
    if not all(step.handed_rightly for step in steps):
        return []
    return [step.groups[name].optimizer for step in steps for name in names if name in step.groups]


_Change = Callable[[str, ParamGroup], dict[str, Any]]  # new fields for a parameter's optimizer


def _regrouped(step: StepPlan, change: _Change) -> StepPlan:
    @cache
    def changed(optimizer: Optimizer, *fields: tuple[str, Any]) -> Optimizer:
        try:
            return type(optimizer)(**msgspec.structs.asdict(optimizer) | dict(fields))
        except InputError:  # a fit may step out of range
            return optimizer

    groups = {
        name: ParamGroup(changed(group.optimizer, *change(name, group).items()), (), group.base_lr)
        for name, group in step.groups.items()
    }
    return replace(step, groups=groups)


def _rates(step: StepPlan) -> set[float]:
    return {group.optimizer.lr for group in step.groups.values()}


def _base_rate(steps: Sequence[StepPlan], index: int) -> _Change:
    return lambda name, group: {"lr": group.base_lr or steps[0].groups.get(name, group).optimizer.lr}


def _next_rate(steps: Sequence[StepPlan], index: int) -> _Change:
    return _rate_of(steps[min(index + 1, len(steps) - 1)])


def _rate_of(step: StepPlan) -> _Change:
    return lambda name, group: {"lr": step.groups.get(name, group).optimizer.lr}
