"""The slope of a loss along a direction, as its gradient predicts it and two float64 runs measure it."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from conformance.frameworks.trial import CannotRun, Shift, Trial
from conformance.judge import judge
from conformance.judge.elements import ByElement
from conformance.results.finding import Place
from conformance.spec.precision import UNIT_ROUNDOFF
from conformance.steps.verifying.bench import Bench

SIZES = (4e-7, 1e-7, 2.5e-8, 6e-9)


class Loss(NamedTuple):
    step: int
    number: int  # among that step's objectives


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
    blur: float = 0.0

    @property
    def error(self) -> float:
        return self.predicted - self.measured

    @property
    def rounding(self) -> float:
        """Of the two losses, whose difference is divided by the step between them; and of constants."""
        loss = max(abs(self.loss), abs(self.returned_loss or 0))
        return 4 * UNIT_ROUNDOFF["float64"] * (loss + self.terms) / self.size + self.blur


def slope_of(bench: Bench, loss: Loss, shift: Shift, *, traced: bool = False) -> Slope:
    ahead, behind = (_end(bench, loss, shift._replace(size=x), traced) for x in (shift.size, -shift.size))
    if not math.isfinite(ahead.predicted + behind.predicted + ahead.loss + behind.loss):
        raise CannotRun("the step is not finite in float64")
    high, low = ahead.returned_loss, behind.returned_loss
    return ahead._replace(
        predicted=(ahead.predicted + behind.predicted) / 2,
        measured=(ahead.loss - behind.loss) / (2 * shift.size),
        returned=None if high is None or low is None else (high - low) / (2 * shift.size),
    )


def trial_for(bench: Bench, loss: Loss, *, traced: bool) -> Trial:
    """Declared surrogates are held by tracing, which cannot follow a checkpoint."""
    shaken = frozenset(name for name, param in bench.runner.params.items() if param.trainable)
    traced = traced or bool(bench.deliberate)
    return Trial(after=loss.step - 1, wide=True, shaken=shaken, traced=traced, checkpointed=not traced)


def _end(bench: Bench, loss: Loss, shift: Shift, traced: bool) -> Slope:
    outcome = bench.run(replace(trial_for(bench, loss, traced=traced), shift=shift))
    bench.used |= outcome.held
    if loss.number >= len(outcome.objectives):  # all of it lies behind a surrogate
        return Slope(0.0, 0.0, 0.0, 0.0, None, None, shift.size, frozenset())
    _, passes, value = outcome.objectives[loss.number]
    keys: Iterable[int | str] = sorted(shift.params) if shift.first_call is None else passes
    along, terms = zip((0.0, 0.0), *(outcome.slopes.get(key, (0.0, 0.0)) for key in keys), strict=True)
    value = value if outcome.passes else outcome.returned or 0.0
    reached = frozenset(outcome.grads)
    slope = Slope(sum(along), math.hypot(*terms), 0.0, value, None, outcome.returned, shift.size, reached)
    return slope._replace(blur=outcome.blur)


def judged(observed: float, expected: float, sigma: float, tensor: str = "slope", step: int = 1) -> ByElement:
    return judge(np.array(observed), np.array(expected), sigma, Place("gradient", tensor, step))
