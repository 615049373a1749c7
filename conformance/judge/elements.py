"""Judges each element against a spread of its own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from conformance.results.finding import LIMIT, WORST, Finding, Place
from conformance.tensors.tensor import Array


class Gradual(Protocol):
    """A σ that is dear to measure in full."""

    def floors(self) -> Iterator[tuple[Array, float]]:
        """Ever dearer lower bounds of it, each with the share of σ² that it can be expected to reach."""

    def __array__(self) -> Any: ...


Sigma = Array | float | Gradual  # how far rounding typically moves each element; 0 asks for the same value

_LEAST_SIGMA = 2.0**-126


@dataclass(frozen=True)
class ByElement:
    observed: Array | None
    expected: Array
    spread: Sigma
    at: Place
    may_overflow: bool = False  # a gradient was made non-finite on purpose, so such a value may be due

    @cached_property
    def error(self) -> Array:
        """Observed minus expected. Infinite where a value is absent, or is no number when one is due."""
        if self.observed is None or self.observed.shape != self.expected.shape:
            return np.full(self.expected.shape, np.inf)
        observed = self.observed.astype(np.float64)
        with np.errstate(invalid="ignore"):
            error = observed - self.expected
        if np.isfinite(error).all():  # nearly always, and what follows is slow
            return np.asarray(error)
        rightly_broken = self.may_overflow & ~np.isfinite(self.expected) & ~np.isfinite(observed)
        return np.where(np.isfinite(error), error, np.where(rightly_broken, 0.0, np.inf))

    @cached_property
    def scale(self) -> Array:
        return _divisor(self.spread)

    @cached_property
    def scores(self) -> Array:
        return self._over(self.scale)

    @cached_property
    def score(self) -> float:
        return self.score_against(LIMIT)

    def score_against(self, limit: float) -> float:
        """It is above the limit just when the whole σ would put it there. Below, it may be an estimate."""
        for floor, share in getattr(self.spread, "floors", tuple)():
            if (at_most := float(self._over(_divisor(floor)).max())) <= limit:
                return at_most * math.sqrt(share)
        return min(float(self.scores.max()), WORST)

    def _over(self, scale: Array) -> Array:
        return np.asarray(np.minimum(np.abs(self.error), WORST) / scale)

    @property
    def ok(self) -> bool:
        return self.score <= LIMIT

    def finding(self) -> Finding:
        return Finding(
            stage=self.at.stage,
            tensor=self.at.tensor,
            ok=self.ok,
            message="" if self.ok else self._describe(),
            score=float(f"{self.score:.3g}"),
            step=self.at.step,
            rank=self.at.rank,
        )

    def _describe(self) -> str:
        if self.observed is None:
            return "missing"
        if self.observed.shape != self.expected.shape:
            return f"has shape {self.observed.shape}, should be {self.expected.shape}"
        worst = np.unravel_index(self.scores.argmax(), self.scores.shape)
        allowed = LIMIT * np.broadcast_to(self.spread, self.scores.shape)[worst]
        margin = f"± {allowed:.1g}" if allowed > 0 else "exactly"
        values = f"{float(self.observed[worst]):.9g}, should be {self.expected[worst]:.9g} {margin}"
        if not (np.isfinite(self.expected[worst]) or self.may_overflow):  # it follows from an earlier failure
            values = f"{float(self.observed[worst]):.9g}, from values that were already not finite"
        if not worst:
            return values
        off = f"{np.count_nonzero(self.scores > LIMIT)} of {self.scores.size} elements off"
        return f"{off}; worst at {list(map(int, worst))}: {values}"


def _divisor(sigma: Sigma) -> Array:
    """σ, made safe to divide by. Where the ensemble broke down it allows nothing."""
    sigma = np.asarray(sigma)
    return np.where(np.isfinite(sigma), sigma, 0.0) + _LEAST_SIGMA
