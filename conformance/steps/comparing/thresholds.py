"""The spread of a user's loss, gradients and buffers: how far rounding may take two sides apart.

There is no oracle for a user's model, so the limits are powers of the unit roundoff u, tightened by
the reference's own measured error where it has a float64 run.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from conformance.judge.norms import Gap, Limits
from conformance.results.finding import LIMIT
from conformance.spec.precision import UNIT_ROUNDOFF

WIDE, SINGLE = UNIT_ROUNDOFF["float64"], UNIT_ROUNDOFF["float32"]
_HIDDEN_CAST = 32 * SINGLE  # what one float32 operation does to a float64 run
_AS_GOOD = 10  # times the reference's own error, within which another framework's rounding usually is
_AFTER_KINK = 64  # times its gap; a pretrained ResNet has shown 47
_AS_BAD = 1000  # correct frameworks differ this much in their rounding


def floor_of(gaps: Iterable[Gap]) -> float:
    """The size below which one of these tensors may hold nothing but rounding."""
    sizes = [gap.rms for gap in gaps if 0 < gap.ee < math.inf]
    return float(np.median(sizes)) / LIMIT if sizes else 0.0


def limits(unit: float, own_error: float | None = None, *, kinks: bool = False) -> Limits:
    """`kinks` is for gradients: one ReLU that rounds to the other side changes them by a whole term."""
    agrees = math.sqrt(unit)  # half of the digits
    if unit == WIDE:  # too fine to reach a kink
        return Limits(agrees, _HIDDEN_CAST)
    differs = unit ** (1 / 8 if kinks else 1 / 3)
    if own_error is None:
        return Limits(agrees, differs)
    own_error = max(own_error, unit)
    differs = differs if kinks else min(differs, _AS_BAD * own_error)
    # A kink in the reference itself inflates its error, which must not loosen what passes.
    return Limits(min(agrees, _AS_GOOD * own_error), max(differs, _AS_GOOD * own_error))


class Drift(NamedTuple):
    """How far two runs have parted."""

    weights: float  # their relative distance, which acts as a roundoff of that size
    kink: float  # the largest gap in the step before, if it was more than rounding

    def limits(self, unit: float, *, kinks: bool) -> Limits:
        if not kinks:
            return limits(max(unit, self.weights, self.kink))
        unit = max(unit, self.weights)
        if unit < SINGLE / LIMIT**2 and not self.kink:  # float64 on both sides
            return limits(unit, kinks=True)
        # Drift crosses kinks often, and a kink moves the weights just where the loss is sharpest.
        return Limits(
            max(unit ** (1 / 6), _AFTER_KINK * self.kink), max(unit ** (1 / 8), 2 * _AFTER_KINK * self.kink)
        )
