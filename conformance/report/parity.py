"""How far apart two backends' first steps are. Both start that step from the same state."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from msgspec import Struct

from conformance.results.case import CaseResult
from conformance.results.run import RunResults
from conformance.results.sketch import Sketch

QUANTITIES = ("loss", "gradient", "update")
HOW_MEASURED = (
    "Relative distance in each case's first step: the median, the worst where both pass, and the worst. "
    "Losses are exact; gradients and updates are "
    "count-sketch estimates of the L2 distance, with a standard deviation of up to an eighth of it."
)


class Spread(Struct, frozen=True):
    """The relative distances of one quantity over the cases in which both runs have it."""

    cases: int
    median: float
    worst_passing: float | None  # over the cases that both runs pass
    worst: float
    worst_case: str

    @property
    def figures(self) -> list[str]:
        return ["none" if x is None else brief(x) for x in (self.median, self.worst_passing, self.worst)]


class Pair(Struct, frozen=True):
    """Two runs, by their places in the list of runs. Gradient and update distances are estimates."""

    runs: tuple[int, int]
    same_references: bool
    loss: Spread | None
    gradient: Spread | None
    update: Spread | None

    @property
    def spreads(self) -> tuple[Spread | None, ...]:
        return self.loss, self.gradient, self.update

    @property
    def cells(self) -> list[str]:
        return [", ".join(spread.figures) if spread else "not observed" for spread in self.spreads]


def pairs(together: Sequence[RunResults]) -> Iterator[Pair]:
    firsts = [comparable(each.with_older) for each in together]
    for a, b in combinations(range(len(together)), 2):
        if apart := {
            case: distances(r, firsts[b][case]) for case, r in firsts[a].items() if case in firsts[b]
        }:
            same = together[a].run.references == together[b].run.references
            passing = {case for case in apart if firsts[a][case].status == firsts[b][case].status == "pass"}
            yield Pair((a, b), same, *(_spread(apart, passing, quantity) for quantity in QUANTITIES))


def comparable(results: Sequence[CaseResult]) -> dict[str, CaseResult]:
    """Each case in the first mode that ran it, which is the default mode if the run had that."""
    found: dict[str, CaseResult] = {}
    for result in results:
        if result.first_step:
            found.setdefault(result.case, result)
    return found


def distances(one: CaseResult, other: CaseResult) -> dict[str, float]:
    """By quantity, without those that either lacks."""
    a, b = one.first_step, other.first_step
    if not (a and b):
        return {}
    found = {
        "loss": _between_losses(a.loss, b.loss),
        "gradient": _between_sketches(a.gradient, b.gradient),
        "update": _between_sketches(a.update, b.update),
    }
    return {quantity: value for quantity, value in found.items() if math.isfinite(value)}


def _between_losses(one: float | None, other: float | None) -> float:
    if one is None or other is None:
        return math.nan
    return abs(one - other) / (max(abs(one), abs(other)) or 1)


def _between_sketches(one: Sketch | None, other: Sketch | None) -> float:
    return abs(one.distance(other)) if one and other and len(one.buckets) == len(other.buckets) else math.nan


def _spread(apart: Mapping[str, Mapping[str, float]], passing: set[str], quantity: str) -> Spread | None:
    by_case = {case: found[quantity] for case, found in apart.items() if quantity in found}
    if not by_case:
        return None
    worst = max(by_case, key=by_case.__getitem__)
    worst_passing = max((by_case[case] for case in passing & by_case.keys()), default=None)
    median = statistics.median_high(by_case.values())
    return Spread(len(by_case), median, worst_passing, by_case[worst], worst)


def brief(distance: float) -> str:
    """Two digits: an estimate has no more."""
    return f"{distance:.1e}".replace("e-0", "e-") if 0 < distance < 0.01 else f"{distance:.2g}"
