"""The one diagnosis: make each mistake, and name those that give what was observed.

A check supplies its own suspects, and its own way to try one. What it tries is a hypothesis: a fault to
plant in the oracle, other settings for an update, or the tensor that a mistaken sync would have written.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import msgspec
import numpy as np

from conformance.faults import FAULTS
from conformance.faults.fault import Fault, setting
from conformance.results.finding import LIMIT
from conformance.spec import Array
from conformance.spec.base import Spec

H = TypeVar("H")
Suspect = tuple[str, H]  # a cause in words, and its hypothesis

_ITERATIONS = 12


def diagnose(rounds: Iterable[Iterable[Suspect[H]]], explains: Callable[[H], bool]) -> list[str]:
    """Every cause that fits, of the first round in which any does. Later rounds are not even made."""
    fitting = ([cause for cause, hypothesis in suspects if explains(hypothesis)] for suspects in rounds)
    return next(filter(None, fitting), [])


def named(fault: str, evidence: str = "") -> str:
    return f"{fault}: {FAULTS[fault].summary}" + (f" ({evidence})" if evidence else "")


@dataclass(frozen=True)
class Knob(Generic[H]):
    """A scalar that could be wrong."""

    name: str
    right: float | None  # None where there should be no such thing
    start: float  # of the search
    turned: Callable[[float], H]


def float_arguments(specs: Iterable[Spec]) -> list[tuple[type[Spec], str, float]]:
    """Each kind, field and value once."""
    fields = ((type(spec), *field) for spec in specs for field in msgspec.structs.asdict(spec).items())
    return list(dict.fromkeys(field for field in fields if isinstance(field[2], float)))


def argument_knobs(specs: Iterable[Spec]) -> Iterator[Knob[Fault]]:
    def turned(kind: type[Spec], field: str, right: float, value: float) -> Fault:
        return Fault(change=setting(kind, lambda part: getattr(part, field) == right, **{field: value}))

    for kind, field, right in float_arguments(specs):
        yield Knob(f"{kind.__name__}.{field}", right, right, partial(turned, kind, field, right))


def fitted(knobs: Iterable[Knob[H]], scores: Callable[[H], Array]) -> Iterator[Suspect[H]]:
    """Each knob at its best value, if that comes close. `scores` are signed errors over their spread."""
    for knob in knobs:
        if (value := _fit(knob, scores)) is not None:
            right = "none" if knob.right is None else f"{knob.right:g}"
            yield f"{knob.name} is {value:.9g} instead of {right}", knob.turned(value)


@np.errstate(invalid="ignore")  # a NaN in the record gives infinite scores
def _fit(knob: Knob[H], scores: Callable[[H], Array]) -> float | None:
    """The value with the fewest digits that fits about as well as any, by the secant method on the scores."""

    def misfit(value: float) -> float:
        return float(np.abs(scores(knob.turned(value))).max())

    previous, value = knob.start, knob.start * 0.999 or 1e-3
    before = scores(knob.turned(previous))
    for _ in range(_ITERATIONS):
        now = scores(knob.turned(value))
        change = now - before
        if not (np.isfinite(change).all() and change.any()):
            break
        step = -(value - previous) * float(change @ now / (change @ change))
        if abs(step) <= 1e-9 * abs(value):
            break
        previous, before, value = value, now, _within_range(knob.start, value, value + step)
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
