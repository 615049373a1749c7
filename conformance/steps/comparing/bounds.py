"""How far two sides' loss, gradients and buffers may lie apart: a measured spread, or else one rule."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from conformance.judge.norms import Gap, Limits
from conformance.results.finding import LIMIT
from conformance.spec.precision import SINGLE
from conformance.steps.recording.spread import Spread


class Bound(NamedTuple):
    """A spread, under the candidate's names."""

    spread: Spread
    origins: Mapping[str, tuple[str, ...]] | None = None  # the names in the spread, if it is the reference's

    def sigma(self, stage: str, name: str) -> float | None:
        """A part of a fused tensor gets that of the whole."""
        sigmas = self.spread.sigmas.get(stage, {})
        names = self.origins.get(name, ()) if self.origins is not None and stage != "forward" else (name,)
        found = [sigmas[each] for each in names if each in sigmas]
        return math.hypot(*found) if found else None


def unmeasured(unit: float, *, kinks: bool = False) -> Limits:
    """Without a spread, a few roundings agree, and two thirds of the digits gone is gross.

    `kinks` is for gradients: one ReLU that rounds to the other side changes them by a whole term.
    """
    agrees = min(LIMIT**2 * max(unit, SINGLE), math.sqrt(unit))
    return Limits(agrees, unit ** (1 / 8 if kinks and unit >= SINGLE else 1 / 3))


GROSS = unmeasured(SINGLE, kinks=True).differs  # the gap of a float32 gradient that no kink explains


class Drift(NamedTuple):
    """After the first step no spread is measured, and how far the runs have parted acts as the roundoff."""

    weights: float  # their relative distance
    kink: float  # the largest gap in the step before, if it was more than rounding
    is_smooth: bool  # the reference was seen to have no kinks at all
    most: float = math.inf  # that agrees; known from the first step's spread while the weights are the same

    def limits(self, unit: float, *, kinks: bool) -> Limits:
        if unit < SINGLE / LIMIT**2 or not kinks:
            return unmeasured(unit)._replace(agrees=min(math.sqrt(unit), self.most))
        # A kink moves the weights just where the loss is sharpest: its gap has grown 47 times in one step.
        gross = unmeasured(max(unit, SINGLE), kinks=not self.is_smooth).differs
        gross = max(gross, 2 * LIMIT**2 * self.kink * (not self.is_smooth))
        return Limits(min(gross / 2, self.most), gross)


def floor_of(gaps: Iterable[Gap]) -> float:
    """The size below which one of these tensors may hold nothing but rounding."""
    sizes = [gap.rms for gap in gaps if 0 < gap.ee < math.inf]
    return float(np.median(sizes)) / LIMIT if sizes else 0.0
