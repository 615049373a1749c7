"""The one judge: observed values against expected ones, within a spread, wherever they came from."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, overload

import numpy as np

from conformance.judge.bits import ByBits, Exact, by_bits
from conformance.judge.elements import ByElement, Sigma
from conformance.judge.norms import ByLength, Length, measure
from conformance.judge.roundings import ByRounding, Rounding, by_rounding
from conformance.results.finding import LIMIT, STAGES, Finding, Place
from conformance.tensors.digests import Entry
from conformance.tensors.tensor import Array, LazyTensor

_NEGLIGIBLE = 1 / 16  # of σ: a shift this small leaves a tensor comparable with the reference


@overload
def judge(observed: Entry, expected: Entry, spread: Exact, at: Place) -> ByBits: ...
@overload
def judge(observed: LazyTensor, expected: LazyTensor, spread: Rounding, at: Place) -> ByRounding: ...
@overload
def judge(observed: LazyTensor | None, expected: LazyTensor, spread: Length, at: Place) -> ByLength: ...
@overload
def judge(
    observed: Array | None, expected: Array, spread: Sigma, at: Place, may_overflow: bool = False
) -> ByElement: ...
def judge(
    observed: Any,
    expected: Any,
    spread: Exact | Rounding | Length | Sigma,
    at: Place,
    may_overflow: bool = False,
) -> ByBits | ByRounding | ByLength | ByElement:
    """The kind of spread says how to measure. Each measure has `ok`, `finding()` and its numbers."""
    match spread:
        case Exact():
            return by_bits(observed, expected, spread, at)
        case Rounding():
            return by_rounding(observed, expected, spread, at)
        case Length():
            return ByLength(measure(expected, observed), spread, at)
        case _:
            return ByElement(observed, expected, spread, at, may_overflow)


@dataclass(frozen=True)
class Judgement:
    """Of all the tensors of some steps."""

    comparisons: list[ByElement]
    structural: list[Finding]  # what is wrong without any arithmetic, such as a name or a dtype
    left_out: list[str] = field(default_factory=list)  # of the reference stage

    @cached_property
    def findings(self) -> list[Finding]:
        """The earliest step and stage first; the reference, which sums up the others, last."""
        findings = self.structural + [comparison.finding() for comparison in self.comparisons]
        return sorted(findings, key=lambda f: (f.stage == "reference", f.step, STAGES.index(f.stage)))

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.ok]

    def with_gradients_as_found(self) -> "Judgement":
        """Lets the `reference` stage's weights move as far as the gradients' own rounding took them.

        A gradient that is right to within its bound may still have the other sign, which no noisy run had,
        and Adam then steps the other way. The `update` stage has judged that step.
        """
        first = [each for each in self.comparisons if each.at.step == 1]
        if not all(each.ok for each in first if each.at.stage == "gradient"):
            return self
        replayed = {(x.at.tensor, x.at.rank): x.expected for x in first if x.at.stage == "update"}

        def widened(each: ByElement) -> ByElement:
            due = replayed.get((each.at.tensor, each.at.rank))
            if each.at.stage != "reference" or due is None or each.ok:
                return each
            return replace(each, spread=np.fmax(each.scale, 2 * np.abs(due - each.expected) / LIMIT))

        return replace(self, comparisons=list(map(widened, self.comparisons)))

    def held_to(self, reference: dict[str, Array], canonical: dict[str, Array] | None = None) -> "Judgement":
        """With stored values as the expected ones of the `reference` stage.

        `canonical` is what was expected there before any convention or per-rank strategy. Tensors that
        these move away from it cannot be held to the reference, and are left out.
        """
        kept, left_out = [], set()
        for each in self.comparisons:
            if each.at.stage != "reference":
                kept.append(each)
            elif canonical and _is_moved(each, canonical[each.at.tensor]):
                left_out.add(each.at.tensor)
            else:
                kept.append(replace(each, expected=np.asarray(reference[each.at.tensor])))
        return Judgement(kept, self.structural, sorted(left_out))


def _is_moved(comparison: ByElement, canonical: Array) -> bool:
    return replace(comparison, observed=canonical).score_against(_NEGLIGIBLE) > _NEGLIGIBLE


def judge_all(
    tensors: Iterable[tuple[Array | None, Array, Sigma, Place, bool]], structural: Iterable[Finding] = ()
) -> Judgement:
    """Each of `tensors` holds the arguments of `judge`."""
    return Judgement([judge(*each) for each in tensors], list(structural))
