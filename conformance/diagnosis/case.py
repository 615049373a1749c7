"""Names the faults, or the wrong setting, under which a failed record would have passed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from conformance.diagnosis.symptoms import Symptoms
from conformance.faults import FAULTS
from conformance.faults.fault import Fault, setting
from conformance.judge.elements import Comparison
from conformance.oracle.backward import after_backward
from conformance.results.finding import LIMIT
from conformance.spec import Array, Case, Data, Start
from conformance.spec.base import Spec, parts

_ITERATIONS = 12


@dataclass(frozen=True)
class _Knob:
    """A scalar that could be wrong."""

    name: str
    right: float
    turned: Callable[[float], Fault]


def diagnose(symptoms: Symptoms) -> list[str]:
    """Every cause that explains all that is wrong: faults if any do, else values of one scalar."""
    if not symptoms.first:
        return []
    suspects = [
        fault for fault in symptoms.evidence.touching(FAULTS.values()) if fault not in symptoms.conventions
    ]
    named = [f"{fault.name}: {fault.summary}" for fault in suspects if symptoms.explained_by(fault)]
    return named or [
        f"{knob.name} is {value:g} instead of {knob.right:g}"
        for knob in _knobs(symptoms.evidence.case)
        if (value := _fit(knob, symptoms.under)) is not None and symptoms.explained_by(knob.turned(value))
    ]


def _knobs(case: Case) -> Iterator[_Knob]:
    def scale_gradients(factor: float) -> Fault:
        return Fault("", "", {after_backward: lambda grads: {name: g * factor for name, g in grads.items()}})

    def argument(kind: type[Spec], field: str, right: float) -> _Knob:
        def turned(value: float) -> Fault:
            return Fault(
                "", "", change=setting(kind, lambda part: getattr(part, field) == right, **{field: value})
            )

        return _Knob(f"{kind.__name__}.{field}", right, turned)

    yield _Knob("the gradients' scale", 1.0, scale_gradients)
    arguments = {
        (type(part), field, value): None
        for part in parts(case)
        if not isinstance(part, Data | Start)
        for field, value in msgspec.structs.asdict(part).items()
        if isinstance(value, float)
    }
    yield from (argument(*found) for found in arguments)


def _fit(knob: _Knob, under: Callable[[Fault], list[Comparison]]) -> float | None:
    def scores(value: float) -> Array:
        return np.concatenate([(c.error / c.scale).ravel() for c in under(knob.turned(value))])

    return fit_scalar(knob.right, scores)


@np.errstate(invalid="ignore")  # a NaN in the record gives infinite scores
def fit_scalar(right: float, scores: Callable[[float], Array]) -> float | None:
    """The value with the fewest digits that fits about as well as any, by the secant method on the scores."""

    def misfit(value: float) -> float:
        return float(np.abs(scores(value)).max())

    previous, value = right, right * 0.999 or 1e-3
    before = scores(previous)
    for _ in range(_ITERATIONS):
        now = scores(value)
        change = now - before
        if not (np.isfinite(change).all() and change.any()):
            break
        step = -(value - previous) * float(change @ now / (change @ change))
        if abs(step) <= 1e-9 * abs(value):
            break
        previous, before, value = value, now, _within_range(right, value, value + step)
    best = misfit(value)
    if not math.isfinite(best) or best > 4 * LIMIT:
        return None
    candidates = [0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 10))]
    return next((rounded for rounded in candidates if misfit(rounded) <= max(2 * best, 2)), value)


def _within_range(right: float, value: float, proposed: float) -> float:
    """Settings keep their sign, and a decay factor stays below 1: go most of the way to such an edge."""
    if proposed * value < 0:
        return value / 100
    return (value + 9) / 10 if 0.5 <= right < 1 <= proposed else proposed
