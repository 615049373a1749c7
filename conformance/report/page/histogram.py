"""Error against the bound: how one stage's scores are spread in one run."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from conformance.results.case import RIGHT, CaseResult
from conformance.results.finding import LIMIT

BINS = 40


@dataclass(frozen=True)
class Histogram:
    heights: dict[int, float]  # by bin, from a score of 0 to the bound; the tallest is 1
    within: int  # of the results that pass
    over: int
    failing: bool  # not all that is over the bound is a known bug
    median: float  # this and the next two are of the results that pass
    worst: float
    worst_result: CaseResult | None


def histogram(results: Sequence[CaseResult], stage: str) -> Histogram | None:
    """Of each result's worst tensor. None if no result has this stage."""
    found = [(result.stages[stage], result) for result in results if stage in result.stages]
    if not found:
        return None
    within = [
        (min(max(worst.score or 0, 0), LIMIT), result) for worst, result in found if result.status in RIGHT
    ]
    over = [result for worst, result in found if not worst.ok]
    scores = [score for score, _ in within]
    counts = Counter(min(int(score / LIMIT * BINS), BINS - 1) for score in scores)
    worst, worst_result = max(within, key=lambda scored: scored[0], default=(0.0, None))
    return Histogram(
        heights={place: count / max(counts.values()) for place, count in sorted(counts.items())},
        within=len(within),
        over=len(over),
        failing=any(result.status != "known" for result in over),
        median=statistics.median(scores or [0.0]),
        worst=worst,
        worst_result=worst_result,
    )
