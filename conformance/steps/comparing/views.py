"""One forward and backward pass of one side, with how finely it was computed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from conformance.errors import InputError
from conformance.results.finding import stated
from conformance.spec import PRECISIONS
from conformance.spec.precision import SINGLE, UNIT_ROUNDOFF
from conformance.steps.comparing.pairing import narrowed
from conformance.steps.draft import Draft
from conformance.steps.recording.stored import RecordedStep, Recording
from conformance.tensors.values import equal

WIDE = UNIT_ROUNDOFF["float64"]


@dataclass(frozen=True)
class View:
    step: RecordedStep
    loss: float
    unit: float  # roundoff
    loss_unit: float
    hides_cast: bool = False  # its weights are float64 and its loss is not

    def at_least(self, unit: float) -> "View":
        return replace(self, unit=max(self.unit, unit), loss_unit=max(self.loss_unit, unit))


def views_of(reference: Recording, candidate: Recording, number: int) -> tuple[View, View]:
    """A stated precision is allowed to the candidate, whichever side states it."""
    return view_of(reference, number), view_of(candidate, number).at_least(_stated(reference, candidate))


def view_of(recording: Recording, number: int) -> View:
    step = recording.steps[number - 1]
    loss, unit = float(step.stored["loss"].load()), _roundoff(recording.coarsest_format)
    # By chance, one float64 in 2²⁹ is also a float32. Short numbers, such as 0.5, prove nothing.
    hides_cast = unit == WIDE and float(np.float16(loss)) != loss == float(np.float32(loss))
    unit = SINGLE if hides_cast else unit
    return View(step, loss, unit, unit, hides_cast)


def widest(recording: Recording, own: View, number: int) -> View | None:
    """The step in float64, if it was recorded so."""
    if own.unit == WIDE:
        return own
    if number > 1 or recording.twin is None:
        return None
    if own.step.notes.dropout and not recording.spread:  # any other second run drops other elements
        return None
    for name, start in recording.start.items():
        other = recording.twin.start.get(name)
        if other is not start and not (
            other and equal(narrowed(other, start.dtype), narrowed(start, start.dtype))
        ):
            raise InputError(f"{recording.twin.folder}: {name!r} does not start as in {recording.folder}")
    twin = view_of(recording.twin, 1)
    if twin.unit != WIDE:
        raise InputError(f"{recording.twin.folder}: not a float64 run; look for a cast in its loss")
    # The helper's loss is what was back-propagated, which need not be what the user reported.
    is_same_loss = math.isclose(twin.loss, own.loss, rel_tol=math.sqrt(own.unit))
    return twin if is_same_loss else replace(twin, loss=own.loss, loss_unit=own.unit)


def check_precision(reference: Recording, candidate: Recording, draft: Draft) -> None:
    """Or a candidate would loosen its own limits. A float64 reference is a yardstick, and no demand."""
    ours, theirs = reference.coarsest_format, candidate.coarsest_format
    measured = reference.spread.unit if reference.spread else 0.0
    if _roundoff(theirs) > max(_roundoff(ours), SINGLE, measured, _stated(reference, candidate)):
        fact = f"the candidate computes in {theirs}, and the reference in {ours}"
        draft.rows.append(stated("setup", "precision", "differs", fact))
        name = theirs if theirs in UNIT_ROUNDOFF else "bfloat16"
        draft.causes.append(("setup", f'{fact}; if that is meant, state "precision": "{name}" in settings='))
        if theirs == "tf32":
            draft.notes.append('cuDNN uses TF32 by default; torch.backends.fp32_precision = "ieee" ends that')


def _stated(*recordings: Recording) -> float:
    names = {each.steps[0].notes.stated_precision for each in recordings}
    return max((UNIT_ROUNDOFF[PRECISIONS[name].products] for name in names if name), default=0.0)


def _roundoff(dtype: str) -> float:
    return UNIT_ROUNDOFF.get(dtype, UNIT_ROUNDOFF["bfloat16"])
