"""How far apart two tensors are, and how far rounding may take them.

There is no oracle for a user's model, so the limits are powers of the unit roundoff u, tightened by
the reference's own measured error where it has a float64 run.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from conformance.results.finding import LIMIT, Agreement
from conformance.spec.precision import UNIT_ROUNDOFF
from conformance.tensors.tensor import LazyTensor

WIDE, SINGLE = UNIT_ROUNDOFF["float64"], UNIT_ROUNDOFF["float32"]
_HIDDEN_CAST = 32 * SINGLE  # what one float32 operation does to a float64 run
_AS_GOOD = 10  # times the reference's own error, within which another framework's rounding usually is
_AFTER_KINK = 64  # times its gap; a pretrained ResNet has shown 47
_AS_BAD = 1000  # correct frameworks differ this much in their rounding


class Gap(NamedTuple):
    """Sums over the expected values e and the differences d from them."""

    size: int
    ee: float
    ed: float
    dd: float
    lost: int  # elements that are zero and should not be
    nonzero: int  # of the expected

    @property
    def rms(self) -> float:
        return math.sqrt(self.ee / max(self.size, 1))

    def relative(self, least_rms: float) -> float:
        """A true gradient of zero is all rounding, of about the size of its neighbours'. Hence the floor."""
        if not math.isfinite(self.dd):
            return math.inf
        return self.dd and math.sqrt(self.dd / (max(self.ee, self.size * least_rms**2) or self.dd))


class Limits(NamedTuple):
    agrees: float  # up to here
    differs: float  # from here

    def state(self, gap: float) -> Agreement:
        return "agrees" if gap <= self.agrees else "doubtful" if gap <= self.differs else "differs"


def measure(expected: LazyTensor, observed: LazyTensor | None) -> Gap:
    """No tensor stands for zeros."""
    if observed and observed.shape != expected.shape:  # a buffer that grew otherwise
        return measure(expected, None)._replace(dd=math.inf)
    ee = ed = dd = 0.0
    lost = nonzero = 0
    for span in expected.spans():
        e = expected.read(*span).astype(np.float64)
        o = observed.read(*span).astype(np.float64) if observed else np.zeros_like(e)
        d = o - e
        ee, ed, dd = ee + np.einsum("i,i", e, e), ed + np.einsum("i,i", e, d), dd + np.einsum("i,i", d, d)
        is_due = e != 0
        lost += int(np.count_nonzero(is_due & (o == 0)))
        nonzero += int(np.count_nonzero(is_due))
    return Gap(expected.size, float(ee), float(ed), float(dd), lost, nonzero)


def least_rms(gaps: Iterable[Gap]) -> float:
    found = [gap.rms for gap in gaps if 0 < gap.ee < math.inf]
    return float(np.median(found)) / LIMIT if found else 0.0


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
