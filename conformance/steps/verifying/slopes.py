"""The slope of a loss along a direction, as its gradient predicts it and two float64 runs measure it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from conformance.frameworks.trial import CannotRun, Shift, Trial
from conformance.judge import judge
from conformance.judge.elements import ByElement
from conformance.results.finding import Place
from conformance.spec.precision import UNIT_ROUNDOFF
from conformance.steps.verifying.bench import Bench

SIZES = (4e-7, 1e-7, 2.5e-8, 6e-9)


class Slope(NamedTuple):
    """The prediction is the mean of the gradients at both ends, which cancels curvature."""

    predicted: float
    terms: float  # the length of the terms that it sums
    measured: float  # of what was back-propagated
    loss: float
    returned: float | None  # the slope of what the step returned
    returned_loss: float | None
    size: float
    reached: frozenset[str]

    @property
    def rounding(self) -> float:
        """Of the two losses, whose difference is divided by the step between them."""
        loss = max(abs(self.loss), abs(self.returned_loss or 0))
        return 4 * UNIT_ROUNDOFF["float64"] * (loss + self.terms) / self.size


def slope_of(bench: Bench, objective: int, shift: Shift, *, traced: bool) -> Slope:
    ends = []
    for size in (shift.size, -shift.size):
        trial = Trial(
            wide=True,
            shaken=frozenset(name for name, param in bench.runner.params.items() if param.trainable),
            shift=shift._replace(size=size),
            traced=traced,
            checkpointed=not traced,
        )
        outcome = bench.run(trial)
        bench.used |= outcome.held
        if objective >= len(outcome.objectives):
            return Slope(0.0, 0.0, 0.0, 0.0, None, None, shift.size, frozenset())
        _, passes, loss = outcome.objectives[objective]
        keys: Iterable[int | str] = sorted(shift.params) if shift.first_call is None else passes
        along, terms = zip((0.0, 0.0), *(outcome.slopes.get(key, (0.0, 0.0)) for key in keys), strict=True)
        loss = loss if outcome.passes else outcome.returned or 0.0
        ends.append((sum(along), math.hypot(*terms), loss, outcome.returned, frozenset(outcome.grads)))
        del outcome
    (ahead, length, high, returned, reached), (behind, _, low, returned_low, _) = ends
    if not math.isfinite(ahead + behind + high + low):
        raise CannotRun("the step is not finite in float64")
    other = None if returned is None or returned_low is None else (returned - returned_low) / (2 * shift.size)
    return Slope(
        (ahead + behind) / 2,
        length,
        (high - low) / (2 * shift.size),
        high,
        other,
        returned,
        shift.size,
        reached,
    )


def judged(observed: float, expected: float, sigma: float, tensor: str = "slope") -> ByElement:
    return judge(np.array(observed), np.array(expected), sigma, Place("gradient", tensor, 1))
