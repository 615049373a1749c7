"""One observed tensor against its expected value and its bound."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.results.finding import LIMIT, Finding
from conformance.spec import Array

_LEAST_SIGMA = 2.0**-126
_WORST_SCORE = 1e99  # JSON has no infinity


@dataclass(frozen=True)
class Comparison:
    stage: str
    tensor: str
    step: int
    rank: int | None
    observed: Array | None
    expected: Array
    sigma: Array | float = 0.0  # 0 asks for the same value
    injected: bool = False  # the case made a gradient non-finite, so such a value may be due

    @property
    def key(self) -> tuple[str, str, int, int | None]:
        return self.stage, self.tensor, self.step, self.rank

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
        rightly_broken = self.injected & ~np.isfinite(self.expected) & ~np.isfinite(observed)
        return np.where(np.isfinite(error), error, np.where(rightly_broken, 0.0, np.inf))

    @cached_property
    def scale(self) -> Array:
        """σ, made safe to divide by. Where the ensemble broke down it allows nothing."""
        return np.where(np.isfinite(self.sigma), self.sigma, 0.0) + _LEAST_SIGMA

    @cached_property
    def scores(self) -> Array:
        return np.asarray(np.minimum(np.abs(self.error), _WORST_SCORE) / self.scale)

    @cached_property
    def score(self) -> float:
        return min(float(self.scores.max()), _WORST_SCORE)

    @property
    def ok(self) -> bool:
        return self.score <= LIMIT

    def finding(self) -> Finding:
        return Finding(
            stage=self.stage,
            tensor=self.tensor,
            ok=self.ok,
            message="" if self.ok else self._describe(),
            score=float(f"{self.score:.3g}"),
            step=self.step,
            rank=self.rank,
        )

    def _describe(self) -> str:
        if self.observed is None:
            return "missing"
        if self.observed.shape != self.expected.shape:
            return f"has shape {self.observed.shape}, should be {self.expected.shape}"
        worst = np.unravel_index(self.scores.argmax(), self.scores.shape)
        allowed = LIMIT * np.broadcast_to(self.sigma, self.scores.shape)[worst]
        margin = f"± {allowed:.1g}" if allowed > 0 else "exactly"
        values = f"{float(self.observed[worst]):.9g}, should be {self.expected[worst]:.9g} {margin}"
        if not (np.isfinite(self.expected[worst]) or self.injected):  # it follows from an earlier failure
            values = f"{float(self.observed[worst]):.9g}, from values that were already not finite"
        if not worst:
            return values
        off = f"{np.count_nonzero(self.scores > LIMIT)} of {self.scores.size} elements off"
        return f"{off}; worst at {list(map(int, worst))}: {values}"
