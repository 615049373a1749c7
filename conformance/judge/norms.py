"""Judges a tensor as a whole, by the length of its difference. It reads a chunk at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from conformance.results.finding import LIMIT, WORST, Agreement, Finding, Place, stated
from conformance.tensors.tensor import LazyTensor


class Limits(NamedTuple):
    """What stands in for a spread that was not measured, as shares of a tensor's size.

    Between the two there is doubt.
    """

    agrees: float  # up to here
    differs: float  # from here
    floor: float = 0.0  # the least root mean square that counts as its size

    def state(self, distance: float) -> Agreement:
        return "agrees" if distance <= self.agrees else "doubtful" if distance <= self.differs else "differs"


class Length(NamedTuple):
    """A measured spread of a whole tensor: how far rounding typically moves it, in the L2 norm."""

    sigma: float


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

    def relative(self, floor: float) -> float:
        """A true gradient of zero is all rounding, of about the size of its neighbours'. Hence the floor."""
        if not math.isfinite(self.dd):
            return math.inf
        return self.dd and math.sqrt(self.dd / (max(self.ee, self.size * floor**2) or self.dd))


@dataclass(frozen=True)
class ByNorm:
    gap: Gap
    spread: Limits
    at: Place

    @property
    def distance(self) -> float:
        distance = self.gap.relative(self.spread.floor)
        return distance if distance < WORST else WORST

    @property
    def ok(self) -> bool:
        return self.distance <= self.spread.agrees

    def finding(self, detail: str = "") -> Finding:
        """`detail` leads the message, if there is one."""
        off = f"off by {self.distance:.2g} of its size, where {self.spread.agrees:.1g} agrees"
        message = "; ".join(filter(None, (detail, "not finite" if self.distance == WORST else off)))
        state = self.spread.state(self.distance)
        found = stated(self.at.stage, self.at.tensor, state, "" if self.ok else message, self.at.step)
        return replace(found, gap=float(f"{self.distance:.3g}"))


@dataclass(frozen=True)
class ByLength:
    gap: Gap
    spread: Length
    at: Place

    @property
    def score(self) -> float:
        """A spread that is no number allows nothing."""
        sigma = self.spread.sigma if math.isfinite(self.spread.sigma) else 0.0
        score = math.sqrt(self.gap.dd) / (sigma + 1e-300)
        return score if score < WORST else WORST

    @property
    def ok(self) -> bool:
        return self.score <= LIMIT

    def finding(self, detail: str = "") -> Finding:
        """`detail` leads the message, if there is one."""
        distance = self.gap.relative(0.0)
        times = f"or {self.score:.3g} times its spread" if self.score < WORST else "where it has to be exact"
        message = f"off by {distance:.2g} of its size, {times}"
        if not math.isfinite(distance):
            message = "not finite"
        elif self.gap.lost and self.gap.lost == self.gap.nonzero and not detail:
            message = "missing, or all zero"
        message = "; ".join(filter(None, (detail, message)))
        state: Agreement = "agrees" if self.ok else "differs"
        found = stated(self.at.stage, self.at.tensor, state, "" if self.ok else message, self.at.step or None)
        gap = distance if distance < WORST else WORST
        return replace(found, score=float(f"{self.score:.3g}"), gap=float(f"{gap:.3g}"))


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
