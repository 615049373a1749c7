"""One forward and backward pass of one side, with how finely it was computed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from conformance.comparing.gaps import SINGLE, WIDE
from conformance.comparing.layouts import equal
from conformance.comparing.pairing import narrowed
from conformance.errors import InputError
from conformance.judge.bound import UNIT_ROUNDOFF
from conformance.recording.stored import Recording, Step
from conformance.spec import PRECISIONS


@dataclass(frozen=True)
class View:
    step: Step
    loss: float
    unit: float  # roundoff
    loss_unit: float
    hides_cast: bool = False  # its weights are float64 and its loss is not


def view_of(step: Step) -> View:
    loss = float(step.stored["loss"].load())
    formats = {grad.dtype.name for grad in step.under("grad").values()}
    formats |= {PRECISIONS[step.notes.precision].products} if step.notes.precision else set()
    unit = max(UNIT_ROUNDOFF.get(name, UNIT_ROUNDOFF["bfloat16"]) for name in formats)
    # By chance, one float64 in 2²⁹ is also a float32. Short numbers, such as 0.5, prove nothing.
    hides_cast = unit == WIDE and float(np.float16(loss)) != loss == float(np.float32(loss))
    unit = SINGLE if hides_cast else unit
    return View(step, loss, unit, unit, hides_cast)


def widest(recording: Recording, number: int) -> View | None:
    """The step in float64, if it was recorded so."""
    own = view_of(recording.steps[number - 1])
    if own.unit == WIDE:
        return own
    if number > 1 or recording.twin is None or own.step.notes.dropout:  # a second run drops other elements
        return None
    for name, start in recording.start.items():
        other = recording.twin.start.get(name)
        if other is not start and not (
            other and equal(narrowed(other, start.dtype), narrowed(start, start.dtype))
        ):
            raise InputError(f"{recording.twin.folder}: {name!r} does not start as in {recording.folder}")
    twin = view_of(recording.twin.steps[0])
    if twin.unit != WIDE:
        raise InputError(f"{recording.twin.folder}: not a float64 run; look for a cast in its loss")
    # The helper's loss is what was back-propagated, which need not be what the user reported.
    is_same_loss = math.isclose(twin.loss, own.loss, rel_tol=math.sqrt(own.unit))
    return twin if is_same_loss else replace(twin, loss=own.loss, loss_unit=own.unit)
