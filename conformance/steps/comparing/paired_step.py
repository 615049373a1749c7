"""The `forward`, `gradient` and `buffers` stages of one step of both sides."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.judge import judge
from conformance.judge.norms import ByNorm, Gap, Limits, measure
from conformance.results.finding import Finding, Place, stated
from conformance.steps.comparing.pairing import Pairing
from conformance.steps.comparing.thresholds import Drift, floor_of, limits
from conformance.steps.comparing.views import View
from conformance.tensors.dtypes import is_integer
from conformance.tensors.tensor import CHUNK, Tensors, from_array
from conformance.tensors.values import equal

_STAGES = ("gradient", "buffers")  # of many tensors


@dataclass(frozen=True)
class PairedStep:
    """All names are the candidate's."""

    number: int
    pairing: Pairing
    buffers: tuple[str, ...]
    truth: View  # the best that the reference has
    observed: View
    narrow: View | None = None  # the reference's own run, where the truth is its float64 twin
    drift: Drift | None = None  # if the two sides' weights are not the same

    def rows(self) -> list[Finding]:
        return [self._loss(), *(row for stage in _STAGES for row in self._rows(stage))]

    def expected(self, stage: str, view: View | None = None) -> Tensors:
        """The reference's tensors of that stage."""
        step = (view or self.truth).step
        if stage == "gradient":
            return self.pairing.translate(step.under("grad"))
        return {name: x for name, x in self.pairing.translate(step.after).items() if name in self.buffers}

    @cached_property
    def gradient_gaps(self) -> dict[str, Gap]:
        return {name: each.gap for name, each in self._judged["gradient"].items()}

    @cached_property
    def own_gaps(self) -> dict[str, dict[str, Gap]]:
        """By stage, the reference's own run against its float64 twin."""
        # The reference's error says nothing of a candidate that claims fewer digits.
        if self.narrow is None or self.narrow.unit < self.observed.unit:
            return {stage: {} for stage in _STAGES}
        own = {stage: self.expected(stage, self.narrow) for stage in _STAGES}
        return {
            stage: {name: measure(x, own[stage].get(name)) for name, x in self.expected(stage).items()}
            for stage in _STAGES
        }

    @cached_property
    def gradient_floor(self) -> float:
        return floor_of(self.gradient_gaps.values())

    @cached_property
    def forward_limits(self) -> Limits:
        return self._limits(self._typical_error)

    @property
    def unit(self) -> float:
        return max(self.truth.unit, self.observed.unit)

    def own_error(self, stage: str, name: str) -> float | None:
        """Of the reference against its float64 run. No less than is typical."""
        error = self._own_errors[stage].get(name)
        return None if error is None else max(error, self._typical_error or 0.0)

    @cached_property
    def _own_errors(self) -> dict[str, dict[str, float]]:
        floors = {stage: self._floor(gaps) for stage, gaps in self.own_gaps.items()}
        return {
            stage: {name: gap.relative(floors[stage]) for name, gap in gaps.items()}
            for stage, gaps in self.own_gaps.items()
        }

    @cached_property
    def _typical_error(self) -> float | None:
        """One tensor's error, and above all one number's, may be small by luck."""
        errors = self._own_errors["gradient"]
        return float(np.median(list(errors.values()))) if errors else None

    def _floor(self, gaps: dict[str, Gap]) -> float:
        """Counters and constants hold no rounding, and a mask of -1e9 would hide every statistic."""
        step = self.observed.step

        def is_computed(name: str) -> bool:
            return not (is_integer(step.after[name].dtype) or equal(step.before[name], step.after[name]))

        return floor_of(gap for name, gap in gaps.items() if name not in self.buffers or is_computed(name))

    def _limits(self, own_error: float | None, *, kinks: bool = False) -> Limits:
        if self.drift is None:
            return limits(self.unit, own_error, kinks=kinks)
        return self.drift.limits(self.unit, kinks=kinks)

    def _found(self, stage: str) -> Tensors:
        return self.observed.step.under("grad") if stage == "gradient" else self.observed.step.after

    @cached_property
    def _judged(self) -> dict[str, dict[str, ByNorm]]:
        return {stage: self._judge_stage(stage) for stage in _STAGES}

    def _judge_stage(self, stage: str) -> dict[str, ByNorm]:
        found, judged = self._found(stage), {}
        for name, expected in self.expected(stage).items():
            spread = self._limits(self.own_error(stage, name), kinks=stage == "gradient")
            if name in found and is_integer(found[name].dtype):
                spread = Limits(0.0, 0.0)
            judged[name] = judge(found.get(name), expected, spread, Place(stage, name, self.number))
        # The floor comes from all the tensors' sizes. Adding it afterwards saves reading them twice.
        floor = self._floor({name: each.gap for name, each in judged.items()})
        return {name: replace(x, spread=x.spread._replace(floor=floor)) for name, x in judged.items()}

    def _rows(self, stage: str) -> Iterator[Finding]:
        found, narrow = self._found(stage), self.expected(stage, self.narrow) if self.narrow else {}
        for name, judged in self._judged[stage].items():
            if stage == "buffers" and not math.isfinite(judged.gap.ee) and self._is_mask(name):
                yield stated(stage, name, "agrees", step=self.number)
            elif judged.gap.dd != 0 and not math.isfinite(judged.gap.ee):
                yield stated(stage, name, "doubtful", "the reference's is not finite", self.number)
            else:
                best = [judged]
                if not judged.ok and name in narrow and judged.spread.agrees:
                    # Both may have rounded to the same side of a kink.
                    best.append(judge(found.get(name), narrow[name], judged.spread, judged.at))
                is_absent = judged.gap.lost and name not in found
                yield min(best, key=lambda each: each.distance).finding("missing" if is_absent else "")

    def _loss(self) -> Finding:
        expected, observed = self.truth.loss, self.observed.loss
        if not math.isfinite(expected):
            return stated("forward", "loss", "doubtful", f"the reference's is {expected}", self.number)
        unit = max(self.truth.loss_unit, self.observed.loss_unit)
        bounds = self.forward_limits if unit == self.unit else limits(unit)
        judged = judge(
            from_array(np.array(observed)),
            from_array(np.array(expected)),
            bounds._replace(floor=self._sensitivity()),
            Place("forward", "loss", self.number),
        )
        return judged.finding(f"{observed:.10g}, and the reference's is {expected:.10g}")

    def _sensitivity(self) -> float:
        """What a relative change of the weights does to the loss: the scale of one that cancels to zero."""
        total = 0.0
        for name, gap in self.gradient_gaps.items():
            weights = self.observed.step.before[name]
            head = weights.read(0, min(weights.size, CHUNK)).astype(np.float64)
            total += gap.ee * float(head @ head) / max(head.size, 1)
        return math.sqrt(total) if math.isfinite(total) else 0.0

    def _is_mask(self, name: str) -> bool:
        """Attention masks hold infinities, and move on neither side."""
        step, expected = self.observed.step, self.expected("buffers")[name]
        if not expected.shape == step.before[name].shape == step.after[name].shape:
            return False
        chunks = zip(expected.chunks(), step.before[name].chunks(), step.after[name].chunks(), strict=True)
        return all(((right == old) & (old == new)).all() for right, old, new in chunks)
