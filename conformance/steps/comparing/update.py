"""The `update` stage: new weights against the reference's optimizer, run on the candidate's gradients."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from conformance.faults import FAULTS
from conformance.judge.elements import ByElement
from conformance.results.finding import LIMIT, Finding, stated
from conformance.results.text import some
from conformance.spec import ClipNorm
from conformance.spec.precision import UNIT_ROUNDOFF
from conformance.steps.comparing.pairing import Pairing
from conformance.steps.comparing.plan import Plan, StepPlan, clip_binds, clipping, plan_updates
from conformance.steps.comparing.replay import Key
from conformance.steps.comparing.samples import needs_whole, sample
from conformance.steps.comparing.update_causes import update_causes
from conformance.steps.comparing.update_check import UpdateCheck, failing
from conformance.steps.draft import RECORD_FINITE, Draft, restated
from conformance.steps.recording.stored import Recording
from conformance.tensors.tensor import Array, Shape
from conformance.tensors.values import equal, is_finite


def check_updates(reference: Recording, candidate: Recording, pairing: Pairing, draft: Draft) -> None:
    count = min(len(reference.steps), len(candidate.steps))
    if len(reference.steps) != len(candidate.steps):
        message = f"the reference has {len(reference.steps)}, and the candidate {len(candidate.steps)}"
        draft.rows.append(stated("update", "steps", "doubtful", message))
        draft.advice.append(("update", "record as many steps on both sides"))
        draft.untested.append(f"steps after the first {count}, which only one side has")
    if (clipped := [step for step in reference.steps if step.clip]) and not any(map(clip_binds, clipped)):
        draft.untested.append("clipping, as the gradients stayed below the limit")
    if all(_same_weights(reference, candidate, pairing, number) for number in range(count, 0, -1)):
        _check_identical(reference, candidate, pairing, count, draft)
        return
    plan = _replayable(plan_updates(reference, candidate, pairing), reference, pairing, draft)
    if len(plan.steps) < count:
        message = "the reference's settings are not known"
        draft.rows.append(stated("update", "optimizer", "doubtful", message, len(plan.steps) + 1))
        draft.advice.append(("update", _state_them("reference")))
        draft.untested.append(f"the update from step {len(plan.steps) + 1} on")
    if not plan.steps or not follows_own_settings(reference, "reference", draft):
        return
    check, comparisons = _judged(plan, thorough=True)
    draft.rows += _rows(plan, check, comparisons)
    # Causes of a later stage are not shown, and take time to find.
    if failing(comparisons) and not draft.has("differs", "setup", "forward", "gradient", "buffers"):
        causes = update_causes(check, comparisons, plan_updates(candidate, candidate, None).steps)
        causes += _mask_by_ndim(reference, candidate, pairing, failing(comparisons), causes)
        draft.causes += [("update", cause) for cause in causes]
    draft.untested += _untested(plan)


def _same_weights(reference: Recording, candidate: Recording, pairing: Pairing, number: int) -> bool:
    ours, theirs = pairing.translate(reference.steps[number - 1].after), candidate.steps[number - 1].after
    return all(equal(ours[name], theirs[name]) for name in candidate.manifest.params if name in ours)


def _check_identical(
    reference: Recording, candidate: Recording, pairing: Pairing, count: int, draft: Draft
) -> None:
    """The same bits need no replay, so any optimizer will do. But what the user stated must be so."""
    last = reference.steps[count - 1].after
    paired = list(filter(pairing.sources.__contains__, reference.manifest.params))
    if broken := [name for name in paired if not is_finite(last[name])]:
        draft.rows += [
            stated("update", pairing.sources[x], "doubtful", "not finite on both sides", count)
            for x in broken
        ]
        draft.advice.append(("update", RECORD_FINITE))
        return
    if all(equal(reference.start[name], last[name]) for name in paired):
        draft.rows.append(stated("update", "all", "doubtful", "no parameter moved on either side", count))
        draft.advice.append(("update", "record steps that update the weights"))
        draft.untested.append("the update, as no parameter moved")
    else:
        draft.rows += [stated("update", pairing.sources[name], "agrees", step=count) for name in paired]
    for side, recording in (("reference", reference), ("candidate", candidate)):
        if recording.steps[0].is_stated and not follows_own_settings(recording, side, draft):
            break


def _replayable(plan: Plan, reference: Recording, pairing: Pairing, draft: Draft) -> Plan:
    """Leaves out what the reference's settings do not determine in the candidate's layout."""

    def is_laid_out_alike(name: str) -> bool:
        return [reference.start[x].shape for x in pairing.origins[name]] == [plan.recording.start[name].shape]

    names = tuple(name for name in plan.names if is_laid_out_alike(name) or not needs_whole(plan, name))
    for name in sorted(pairing.origins.keys() & set(plan.recording.manifest.params) - set(names)):
        message = "its parts have different settings, or its optimizer depends on the layout"
        draft.rows.append(stated("update", name, "doubtful", message))
        draft.advice.append(("update", "record the candidate's weights in the reference's layout"))
    return dataclasses.replace(plan, names=names)


def follows_own_settings(recording: Recording, side: str, draft: Draft) -> bool:
    """If the reference does not, the candidate would be held to settings that are not the reference's."""
    plan, causes = plan_updates(recording, recording, None), []
    if plan.steps:
        check, comparisons = _judged(plan, thorough=False)
        wrong = [each for each in _rows(plan, check, comparisons) if not each.ok]
        causes = update_causes(check, comparisons) if failing(comparisons) else []
    else:  # an optimizer that the cases lack
        clips = clipping(recording)
        wrong = list(_wrong_clips(clips))
        if any(step.handed is None for step in clips):
            draft.untested.append("the stated clip, as the optimizer is not known")
    if wrong:
        draft.rows += [restated(each, "doubtful", f"in the {side} itself, {each.message}") for each in wrong]
        draft.causes += [("update", f"in the {side} itself, {cause}") for cause in causes]
        draft.advice.append(("update", f"{_state_them(side)}: its loop may clip or scale gradients"))
        draft.untested.append("the candidate's update")
    return not wrong


def replayed_updates(plan: Plan, own: Sequence[StepPlan]) -> tuple[list[Finding], list[str]]:
    """The findings, and the causes that fit. `own` are the settings that the optimizer itself holds."""
    check, comparisons = _judged(plan, thorough=True)
    causes = update_causes(check, comparisons, own) if failing(comparisons) else []
    return list(_rows(plan, check, comparisons)), causes


def _state_them(side: str) -> str:
    return f"state the {side}'s settings in record(settings=...)"


def _judged(plan: Plan, *, thorough: bool) -> tuple[UpdateCheck, dict[Key, ByElement]]:
    check = UpdateCheck(list(sample(plan, thorough=thorough)), plan.steps)
    if all(step.handed is not None or not isinstance(step.clip, ClipNorm) for step in plan.steps):
        return check, check.judged()
    # A clip that was not seen is most likely Optax's, which adds no eps. Neither way is a wrong port.
    optax = check.under(FAULTS["clip-without-eps"])
    if failing(comparisons := optax.judged()) and not failing(others := check.judged()):
        return check, others
    return optax, comparisons


def _wrong_clips(steps: Sequence[StepPlan]) -> Iterator[Finding]:
    for number, step in enumerate(steps, start=1):
        if not step.handed_rightly:
            message = f"the gradients were multiplied by {step.handed:.4g}, not by {step.due_factor:.4g}"
            yield stated("update", "clipping", "differs", message, number)


def _rows(plan: Plan, check: UpdateCheck, comparisons: dict[Key, ByElement]) -> Iterator[Finding]:
    yield from _wrong_clips(plan.steps)
    where = {track.name: track.where for track in check.tracks}
    for (name, _, _), each in comparisons.items():
        message = "" if each.ok else _describe(each, where[name], plan.recording.start[name].shape)
        yield restated(each.finding(), "agrees" if each.ok else "differs", message)


def _describe(comparison: ByElement, where: Array, shape: Shape) -> str:
    worst = int(comparison.scores.argmax())
    observed, expected, scale = (
        float(np.broadcast_to(np.asarray(x), comparison.scores.shape).flat[worst])
        for x in (comparison.observed, comparison.expected, comparison.scale)
    )
    index = list(map(int, np.unravel_index(where[worst], shape)))
    return f"at {index}: {observed:.9g}, should be {expected:.9g} ± {LIMIT * scale:.1g}"


def _mask_by_ndim(
    reference: Recording, candidate: Recording, pairing: Pairing, wrong: list[str], causes: list[str]
) -> list[str]:
    def gained_axes(name: str) -> bool:
        return len(reference.start[pairing.origins[name][0]].shape) < 2 <= len(candidate.start[name].shape)

    if any("weight_decay" in cause for cause in causes) and all(map(gained_axes, wrong)):
        return [f"a decay mask by ndim: {some(wrong)} are vectors in the reference, and have more axes here"]
    return []


def _untested(plan: Plan) -> Iterator[str]:
    if len(plan.steps) == 1 and not any(plan.slots.values()):
        yield "momentum, betas and the schedule, which show from the second step"
    if exotic := [name for name in plan.names if plan.recording.start[name].dtype.name not in UNIT_ROUNDOFF]:
        yield f"the update of integer and 8-bit parameters: {some(exotic)}"
