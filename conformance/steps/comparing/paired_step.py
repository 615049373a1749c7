"""The `forward`, `gradient` and `buffers` stages of one step of both sides."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from conformance.judge.norms import ByLength, ByNorm, Gap, Length, Limits, measure
from conformance.results.finding import LIMIT, Finding, Place, stated
from conformance.spec.precision import SINGLE
from conformance.steps.comparing.bounds import GROSS, Bound, Drift, floor_of, unmeasured
from conformance.steps.comparing.pairing import Pairing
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
    bound: Bound | None = None
    drift: Drift | None = None  # if this is not the first step

    def rows(self) -> list[Finding]:
        return [self._loss(), *(row for stage in _STAGES for row in self._rows(stage))]

    def expected(self, stage: str, view: View | None = None) -> Tensors:
        """The reference's tensors of that stage. Its own run has those that its float64 run lacks."""
        if view is None and self.narrow:
            own, exact = self.expected(stage, self.narrow), self.expected(stage, self.truth)
            is_exact = {x for x in own.keys() & exact.keys() if stage == "gradient" or self._has_moved(x)}
            return own | {name: exact[name] for name in is_exact}
        view = view or self.truth
        if stage == "gradient":
            return self.pairing.translate(view.step.under("grad"))
        after, buffers = self.pairing.translate(view.step.after), set(self.buffers)
        return {name: x for name, x in after.items() if name in buffers}

    @cached_property
    def gradient_gaps(self) -> dict[str, Gap]:
        return self._gaps["gradient"]

    @cached_property
    def gradient_floor(self) -> float:
        return floor_of(self.gradient_gaps.values())

    @cached_property
    def forward_limits(self) -> Limits:
        """For what no kink reaches. A spread may show that less than the rule's gross is no rounding."""
        rule, reach = self.limits(self.unit), self.reach()
        return rule if reach is None else Limits(min(reach, math.sqrt(self.unit)), min(reach, rule.differs))

    @property
    def unit(self) -> float:
        return max(self.truth.unit, self.observed.unit)

    def limits(self, unit: float, *, kinks: bool = False) -> Limits:
        """Of a tensor that has no spread."""
        if not (drift := self.drift):
            return unmeasured(unit, kinks=kinks)
        return drift.limits(
            max(unit, drift.weights, 0 if kinks or drift.is_smooth else drift.kink), kinks=kinks
        )

    def sigma(self, stage: str, name: str) -> float | None:
        return self.bound.sigma(stage, name) if self.bound else None

    def agreeing(self, at: Place) -> float:
        """The largest gap that agrees, in a row that has no score."""
        if self.sigma(at.stage, at.tensor) is not None:
            return GROSS
        return self.limits(self.unit, kinks=at.stage == "gradient").agrees

    def reach(self) -> float | None:
        """The least difference that the spread would have shown, as a share of all gradients."""
        sigmas = {name: self.sigma("gradient", name) for name in self.gradient_gaps}
        length = math.sqrt(
            sum(gap.ee for name, gap in self.gradient_gaps.items() if sigmas[name] is not None)
        )
        return LIMIT * math.hypot(*filter(None, sigmas.values())) / length if 0 < length < math.inf else None

    def _has_moved(self, buffer: str) -> bool:
        """In the float64 run, which may not have seen its new value."""
        step, names = self.truth.step, self.pairing.origins[buffer]
        return not all(name in step.before and equal(step.before[name], step.after[name]) for name in names)

    def _found(self, stage: str) -> Tensors:
        return self.observed.step.under("grad") if stage == "gradient" else self.observed.step.after

    @cached_property
    def _expected(self) -> dict[str, Tensors]:
        return {stage: self.expected(stage) for stage in _STAGES}

    @cached_property
    def _gaps(self) -> dict[str, dict[str, Gap]]:
        found = {stage: self._found(stage) for stage in _STAGES}
        return {
            stage: {name: measure(x, found[stage].get(name)) for name, x in self._expected[stage].items()}
            for stage in _STAGES
        }

    def _floor(self, stage: str) -> float:
        """Counters and constants hold no rounding, and a mask of -1e9 would hide every statistic."""
        step = self.observed.step

        def is_computed(name: str) -> bool:
            return not (is_integer(step.after[name].dtype) or equal(step.before[name], step.after[name]))

        return floor_of(
            gap for name, gap in self._gaps[stage].items() if stage == "gradient" or is_computed(name)
        )

    def _judged(self, gap: Gap, at: Place, floor: float, unit: float) -> ByLength | ByNorm:
        if (sigma := self.sigma(at.stage, at.tensor)) is None:
            return ByNorm(gap, self.limits(unit, kinks=at.stage == "gradient")._replace(floor=floor), at)
        # Noise leaves a zero as it is, where another order of operations leaves rounding.
        least = math.sqrt(gap.ee) if sigma or gap.ee else floor * math.sqrt(gap.size)
        return ByLength(gap, Length(sigma + unit * least), at)

    def _rows(self, stage: str) -> Iterator[Finding]:
        found, narrow = self._found(stage), self.expected(stage, self.narrow) if self.narrow else {}
        floor = self._floor(stage)
        for name, gap in self._gaps[stage].items():
            at = Place(stage, name, self.number)
            if stage == "buffers" and not math.isfinite(gap.ee) and self._is_mask(name):
                yield stated(stage, name, "agrees", step=self.number)
            elif gap.dd != 0 and not math.isfinite(gap.ee):
                yield stated(stage, name, "doubtful", "the reference's is not finite", self.number)
            elif name in found and is_integer(found[name].dtype):
                yield ByNorm(gap, Limits(0.0, 0.0), at).finding()
            else:
                judged = self._judged(gap, at, floor, self.unit)
                if not judged.ok and name in narrow:  # both may have rounded to the same side of a kink
                    judged = _nearer(judged, measure(narrow[name], found.get(name)))
                if self.bound and judged.ok and self.unit == SINGLE and judged.gap.relative(floor) > GROSS:
                    # Kinks can widen a spread this far. Such a gap is no fault, but no agreement either.
                    judged = ByNorm(judged.gap, Limits(GROSS, math.inf, floor), at)
                yield judged.finding("missing" if gap.lost and name not in found else "")

    def _loss(self) -> Finding:
        expected, observed = self.truth.loss, self.observed.loss
        if not math.isfinite(expected):
            return stated("forward", "loss", "doubtful", f"the reference's is {expected}", self.number)

        def gap(due: float) -> Gap:
            return measure(from_array(np.array(due)), from_array(np.array(observed)))

        unit = max(self.truth.loss_unit, self.observed.loss_unit)
        judged = self._judged(gap(expected), Place("forward", "loss", self.number), self._sensitivity(), unit)
        judged = _nearer(judged, gap(self.narrow.loss)) if self.narrow and not judged.ok else judged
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
        step, expected = self.observed.step, self._expected["buffers"][name]
        if not expected.shape == step.before[name].shape == step.after[name].shape:
            return False
        chunks = zip(expected.chunks(), step.before[name].chunks(), step.after[name].chunks(), strict=True)
        return all(((right == old) & (old == new)).all() for right, old, new in chunks)


def _nearer(judged: ByLength | ByNorm, other: Gap) -> ByLength | ByNorm:
    return replace(judged, gap=other) if other.dd < judged.gap.dd else judged
