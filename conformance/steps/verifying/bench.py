"""What the checks share: the user's run, the trials that several of them need, and the measured spread."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conformance.frameworks.running import Runner
from conformance.frameworks.trial import FEW_NOISY_RUNS, MANY_NOISY_RUNS, CannotRun, Outcome, Trial
from conformance.judge import judge
from conformance.judge.norms import Length, measure
from conformance.results.finding import Finding, Place
from conformance.spec.precision import SINGLE
from conformance.steps.verifying.witness import Training, Witness
from conformance.tensors.tensor import Array, LazyTensor, from_array

STEPS = 3  # of real training
LOSS = Place("forward", "loss")
_MOST_BACKOFFS = 6
_LOUD = 32.0  # times the noise; well above the limit, and small enough for bf16 to survive
_WIDE_COPIES = 5  # of the trainable weights: themselves, the gradients, a copy, the expected, a direction

Values = dict[Place, LazyTensor]


class TooLarge(CannotRun):
    """For float64."""


def values_of(outcome: Outcome) -> Values:
    losses = [each.loss for each in outcome.objectives] if outcome.passes else [outcome.returned or 0.0]
    return {
        LOSS: from_array(np.array(losses)),
        **{Place("gradient", name): grad for name, grad in outcome.grads.items()},
        **{Place("buffers", name): buffer for name, buffer in outcome.buffers.items()},
    }


def is_finite(outcome: Outcome) -> bool:
    return all(map(math.isfinite, (*outcome.lengths.values(), *(each.loss for each in outcome.objectives))))


def wrong(rows: Iterable[Finding]) -> list[Finding]:
    return [row for row in rows if row.state == "differs"]


def by_design(*names: str) -> str:
    return f"if this is by design, say so with deliberate={json.dumps(names, ensure_ascii=False)}"


class Ground(NamedTuple):
    trial: Trial
    outcome: Outcome


@dataclass
class _Ensemble:
    centre: Values
    tried: int = 0
    squares: dict[Place, list[float]] = field(default_factory=dict)


@dataclass
class Bench:
    runner: Runner
    settings: Mapping[str, Any]
    deliberate: tuple[str, ...]
    scratch: Path
    tick: Callable[[], None]  # called before each long piece of work
    used: set[str] = field(default_factory=set)  # of `deliberate`: those that named something
    exact_lengths: dict[str, float] = field(default_factory=dict)  # of the gradients in float64
    is_rescaled: bool = False  # a multiple of the returned loss is back-propagated
    _ground: Ground | None = None
    _ensembles: dict[tuple[bool, float], _Ensemble] = field(default_factory=dict)  # by dropout and gain

    def run(self, trial: Trial) -> Outcome:
        if trial.wide and self.lack_of_room:
            raise TooLarge(self.lack_of_room)
        self.tick()
        return self.runner.run(trial)

    def train(self, steps: int = STEPS, norm: float | None = None, *, plain: bool = False) -> Training:
        """With a `norm` only the gradients' way to the optimizer is of interest."""
        witness = Witness(self.settings, None if norm else self.scratch, self.tick)
        return witness.finish(self.runner.train(witness, steps, norm, plain=plain))

    def declares(self, name: str) -> bool:
        """By a glob of its own name, or of a module that it lies in."""
        matching = {x for x in self.deliberate if fnmatchcase(name, x) or fnmatchcase(name, f"{x}.*")}
        self.used |= matching
        return bool(matching)

    @cached_property
    def real(self) -> Outcome:
        """The step as the user runs it, at a loss scale that does not overflow."""
        outcome = self.run(Trial(compiled=True))
        for _ in range(_MOST_BACKOFFS):
            if is_finite(outcome) or not outcome.is_scaled:
                break
            self.runner.back_off()
            outcome = self.run(Trial(compiled=True))
        return outcome

    @cached_property
    def eager(self) -> Outcome:
        return self.run(Trial(surveyed=True))

    @property
    def is_surveyed(self) -> bool:
        return "eager" in vars(self)

    @cached_property
    def training(self) -> Training:
        return self.train()

    @cached_property
    def lack_of_room(self) -> str:
        params = self.runner.params.values()
        weights = sum(each.size * (_WIDE_COPIES if each.trainable else 1) for each in params)
        needed = weights + max(self.runner.gathered(self.eager.survey.peak))
        if needed <= self.runner.room:
            return ""
        sizes = f"about {needed * 8 / 2**30:.2g} GiB, and {self.runner.room * 8 / 2**30:.2g} GiB are free"
        return f"the model is too large for float64, which needs {sizes}"

    def still(self, batch: int = 0) -> Ground:
        """Without dropout, and in float64 if it can be: the ground for what must not matter."""
        if self._ground and self._ground.trial.batch == batch:
            return self._ground
        self._ground, trial = None, Trial(batch, dropout=False)
        try:
            self._ground = Ground(wide := replace(trial, wide=True), self.run(wide))
        except CannotRun:
            self._ground = Ground(trial, self.run(trial))
        return self._ground

    def varied(self, ground: Ground, edits: Mapping[Any, Array]) -> Outcome:
        return self.run(replace(ground.trial, edits=edits))

    def spread(
        self, runs: int = FEW_NOISY_RUNS, *, dropout: bool = True, gain: float = 1.0
    ) -> dict[Place, float]:
        """How far rounding moves each tensor: its distance from a run with noise in every operation."""
        if (dropout, gain) not in self._ensembles:
            centre = self.eager if dropout else self.run(Trial(dropout=False))
            self._ensembles[dropout, gain] = _Ensemble(values_of(centre))
        ensemble = self._ensembles[dropout, gain]
        trial = Trial(dropout=dropout, draws=self.eager.survey.draws if dropout else None, gain=gain)
        while ensemble.tried < runs:
            ensemble.tried += 1
            with suppress(CannotRun):  # noise may push a value out of its domain
                if is_finite(noisy := self.run(replace(trial, noise=ensemble.tried))):
                    found = values_of(noisy)
                    for place in {*ensemble.centre, *found}:  # a rarely chosen expert may be in either alone
                        gap = _measured(found.get(place), ensemble.centre.get(place))
                        ensemble.squares.setdefault(place, []).append(gap)
                    del found
                del noisy
        if not (count := len(ensemble.squares.get(LOSS, ()))):
            raise CannotRun("the step does not survive noise of the size of its own rounding")
        return {place: math.sqrt(sum(each) / count) / gain for place, each in ensemble.squares.items()}

    def judged(self, observed: Values, expected: Values, *, dropout: bool = True) -> list[Finding]:
        """For two runs of which at least one is in the step's own dtypes."""
        for runs in (FEW_NOISY_RUNS, MANY_NOISY_RUNS):  # the more only for what the few find wrong
            rows = _judged(observed, expected, self.spread(runs, dropout=dropout), self.eager.survey.unit)
            if not any(self.runner.gathered(bool(wrong(rows)))):
                break
        return rows

    def judged_repeat(self, one: Outcome, other: Outcome) -> list[Finding]:
        """A step's own randomness is in its noisy runs too. Louder noise, scaled back, leaves little."""
        observed, expected = (values_of(replace(each, buffers={})) for each in (other, one))
        return _judged(observed, expected, self.spread(gain=_LOUD), self.eager.survey.unit)

    def judged_still(self, ground: Ground, outcome: Outcome) -> list[Finding]:
        """The loss and the gradients. Two runs in float64 are held to what rounding would do in float32."""
        observed, expected = (values_of(replace(each, buffers={})) for each in (outcome, ground.outcome))
        if ground.trial.wide:
            return _judged(observed, expected, self.single_spread, SINGLE)
        return self.judged(observed, expected, dropout=False)

    def unit_of(self, ground: Ground) -> float:
        return SINGLE if ground.trial.wide else self.eager.survey.unit

    @cached_property
    def single_spread(self) -> dict[Place, float]:
        """From the nearest noisy run, which met no kink. A tensor that is exactly zero gets a floor."""
        share = min(SINGLE / self.eager.survey.unit, 1.0) if self.eager.survey.unit else 1.0
        floor = SINGLE**2 * math.hypot(*self.eager.lengths.values())
        nearest = {at: math.sqrt(min(self._ensembles[True, 1.0].squares[at])) for at in self.spread()}
        spread = dict.fromkeys((Place("gradient", name) for name in self.runner.params), 0.0) | nearest
        return {place: sigma * share + floor for place, sigma in spread.items()}


def _measured(observed: LazyTensor | None, expected: LazyTensor | None) -> float:
    first, *second = filter(None, (expected, observed))
    return measure(first, next(iter(second), None)).dd


def _judged(observed: Values, expected: Values, spread: dict[Place, float], unit: float) -> list[Finding]:
    """A gradient that one side lacks is zero there. A buffer that one side lacks is a cache."""
    rows = []
    for place in expected | observed:
        got, due = observed.get(place), expected.get(place)
        if place.stage == "buffers" and not (got and due):
            continue
        due = due or replace(observed[place], read=lambda start, stop: np.zeros(stop - start))
        verdict = judge(got, due, Length(spread.get(place, 0.0)), place)
        floor = (unit if due.dtype.kind not in "iub" else 0) * math.sqrt(verdict.gap.ee)
        if place.stage != "buffers" or math.isfinite(verdict.gap.ee):  # an observer starts at infinity
            rows.append(replace(verdict, spread=Length(verdict.spread.sigma + floor)).finding())
    return rows
