"""The `forward`, `gradient` and `buffers` stages of one step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from conformance.results.finding import Finding, stated
from conformance.steps.comparing.layouts import equal
from conformance.steps.comparing.pairing import Pairing
from conformance.steps.comparing.thresholds import Drift, Gap, Limits, least_rms, limits, measure
from conformance.steps.comparing.views import View
from conformance.tensors.dtypes import is_integer
from conformance.tensors.tensor import CHUNK, Tensors

FARTHEST = 1e99  # JSON has no infinity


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

    @cached_property
    def gradient_gaps(self) -> dict[str, Gap]:
        return _gaps(self._gradients(self.truth), self.observed.step.under("grad"))

    @cached_property
    def forward_limits(self) -> Limits:
        return self._limits(self._typical_error)

    @cached_property
    def own_gradient_gaps(self) -> dict[str, Gap]:
        return self._own_gaps(self._gradients)

    @cached_property
    def gradient_floor(self) -> float:
        return self._floor(self.gradient_gaps)

    @property
    def unit(self) -> float:
        return max(self.truth.unit, self.observed.unit)

    def rows(self) -> list[Finding]:
        buffer_gaps = _gaps(self.buffers_of(self.truth), self.observed.step.after)
        own_buffers = self._errors(self._own_gaps(self.buffers_of))
        return [
            self._loss(),
            *self._tensors("gradient", self.gradient_gaps, self._own_gradients, self._gradients),
            *self._tensors("buffers", buffer_gaps, own_buffers, self.buffers_of),
        ]

    def own_error(self, name: str) -> float | None:
        """Of the reference's gradient against its float64 run. No less than is typical."""
        return self._at_least_typical(self._own_gradients, name)

    def buffers_of(self, view: View) -> Tensors:
        return {
            name: x for name, x in self.pairing.translate(view.step.after).items() if name in self.buffers
        }

    def _gradients(self, view: View) -> Tensors:
        return self.pairing.translate(view.step.under("grad"))

    def _limits(self, own_error: float | None, *, kinks: bool = False) -> Limits:
        if self.drift is None:
            return limits(self.unit, own_error, kinks=kinks)
        return self.drift.limits(self.unit, kinks=kinks)

    def _own_gaps(self, pick: Callable[[View], Tensors]) -> dict[str, Gap]:
        # The reference's error says nothing of a candidate that claims fewer digits.
        if self.narrow is None or self.narrow.unit < self.observed.unit:
            return {}
        return _gaps(pick(self.truth), pick(self.narrow))

    def _errors(self, gaps: dict[str, Gap]) -> dict[str, float]:
        floor = self._floor(gaps)
        return {name: gap.relative(floor) for name, gap in gaps.items()}

    def _floor(self, gaps: dict[str, Gap]) -> float:
        """Counters and constants hold no rounding, and a mask of -1e9 would hide every statistic."""
        step = self.observed.step

        def is_computed(name: str) -> bool:
            return not (is_integer(step.after[name].dtype) or equal(step.before[name], step.after[name]))

        return least_rms(gap for name, gap in gaps.items() if name not in self.buffers or is_computed(name))

    @cached_property
    def _own_gradients(self) -> dict[str, float]:
        return self._errors(self.own_gradient_gaps)

    @cached_property
    def _typical_error(self) -> float | None:
        """One tensor's error, and above all one number's, may be small by luck."""
        return float(np.median(list(self._own_gradients.values()))) if self._own_gradients else None

    def _at_least_typical(self, errors: dict[str, float], name: str) -> float | None:
        return max(errors[name], self._typical_error or 0.0) if name in errors else None

    def _loss(self) -> Finding:
        expected, observed = self.truth.loss, self.observed.loss
        if not math.isfinite(expected):
            return stated("forward", "loss", "doubtful", f"the reference's is {expected}", self.number)
        apart = abs(observed - expected)
        gap = apart and apart / (max(abs(expected), self._sensitivity()) or apart)
        unit = max(self.truth.loss_unit, self.observed.loss_unit)
        bounds = self.forward_limits if unit == self.unit else limits(unit)
        return self._row(
            "forward", "loss", gap, bounds, f"{observed:.10g}, and the reference's is {expected:.10g}"
        )

    def _sensitivity(self) -> float:
        """What a relative change of the weights does to the loss: the scale of one that cancels to zero."""
        total = 0.0
        for name, gap in self.gradient_gaps.items():
            weights = self.observed.step.before[name]
            head = weights.read(0, min(weights.size, CHUNK)).astype(np.float64)
            total += gap.ee * float(head @ head) / max(head.size, 1)
        return math.sqrt(total) if math.isfinite(total) else 0.0

    def _tensors(
        self, stage: str, gaps: dict[str, Gap], own: dict[str, float], pick: Callable[[View], Tensors]
    ) -> Iterator[Finding]:
        observed = self.observed.step.under("grad") if stage == "gradient" else self.observed.step.after
        floor, narrow = self._floor(gaps), pick(self.narrow) if self.narrow else {}
        for name, found in gaps.items():
            if stage == "buffers" and not math.isfinite(found.ee) and self._is_mask(name):
                yield stated(stage, name, "agrees", step=self.number)
                continue
            if found.dd != 0 and not math.isfinite(found.ee):
                yield stated(stage, name, "doubtful", "the reference's is not finite", self.number)
                continue
            own_error = self._at_least_typical(own, name)
            bounds, gap = self._limits(own_error, kinks=stage == "gradient"), found.relative(floor)
            if name in observed and is_integer(observed[name].dtype):
                bounds = Limits(0.0, 0.0)
            elif gap > bounds.agrees and name in narrow:  # both may have rounded to the same side of a kink
                gap = min(gap, measure(narrow[name], observed.get(name)).relative(floor))
            is_absent = found.lost and name not in observed
            yield self._row(stage, name, gap, bounds, "missing" if is_absent else "")

    def _is_mask(self, name: str) -> bool:
        """Attention masks hold infinities, and move on neither side."""
        step, expected = self.observed.step, self.buffers_of(self.truth)[name]
        if not expected.shape == step.before[name].shape == step.after[name].shape:
            return False
        chunks = zip(expected.chunks(), step.before[name].chunks(), step.after[name].chunks(), strict=True)
        return all(((right == old) & (old == new)).all() for right, old, new in chunks)

    def _row(self, stage: str, name: str, gap: float, bounds: Limits, values: str) -> Finding:
        gap = gap if gap < FARTHEST else FARTHEST
        state = bounds.state(gap)
        off = (
            "not finite"
            if gap == FARTHEST
            else f"off by {gap:.2g} of its size, where {bounds.agrees:.1g} agrees"
        )
        message = "" if state == "agrees" else "; ".join(filter(None, (values, off)))
        return replace(stated(stage, name, state, message, self.number), gap=float(f"{gap:.3g}"))


def _gaps(expected: Tensors, observed: Tensors) -> dict[str, Gap]:
    return {name: measure(tensor, observed.get(name)) for name, tensor in expected.items()}
