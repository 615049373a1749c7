"""A user's model, layer by layer: the scores of one stage, and where they first go wrong."""

import math
from collections import Counter
from typing import NamedTuple

from conformance.results.check import CheckResult
from conformance.results.finding import LIMIT, STAGES, Finding

_LOWEST, _LEAST_TOP, _HIGHEST = -2, 2, 8  # powers of ten, on the axis


class Point(NamedTuple):
    layer: str
    finding: Finding
    x: float  # this and the next are shares of the plot, from its lower left corner
    y: float


class Plot(NamedTuple):
    stage: str
    points: list[Point]
    verdicts: Counter[str]
    checks: list[str]  # that the scores come from
    first_wrong: Point | None  # only in the stage of the verdict, as later ones inherit its error
    bound: float  # its height
    ticks: dict[str, float]


def plots(result: CheckResult) -> list[Plot]:
    """The one that shows where the verdict comes from is first."""
    made = []
    for stage in STAGES:
        found = [(at, x.name, x.stages[stage]) for at, x in enumerate(result.layers) if stage in x.stages]
        if any(finding.score is not None or not finding.ok for _, _, finding in found):
            # A parameter that is in no optimizer fails at `setup`, and stands under `update`.
            is_marked = result.stage in {stage, *(finding.stage for _, _, finding in found)}
            made.append(_plot(stage, found, len(result.layers), is_marked=is_marked))
    return sorted(made, key=lambda plot: not plot.first_wrong)


def _plot(stage: str, found: list[tuple[int, str, Finding]], layers: int, *, is_marked: bool) -> Plot:
    largest = max(finding.score or 0 for _, _, finding in found)
    top = min(max(math.ceil(math.log10(max(largest, 1))), _LEAST_TOP), _HIGHEST)

    def height(score: float) -> float:
        return min((math.log10(max(score, 10**_LOWEST)) - _LOWEST) / (top - _LOWEST), 1)

    points = [
        Point(
            name,
            finding,
            (at + 0.5) / layers,
            float(not finding.ok) if finding.score is None else height(finding.score),
        )
        for at, name, finding in found
    ]
    # The backward pass meets the last layer first, and hands its error on to all before it.
    wrong = [point for point in points if verdict(point.finding) == "fail"]
    first_wrong = wrong[-1 if stage == "gradient" else 0] if wrong and is_marked else None
    powers = range(_LOWEST, top + 1, 2)
    ticks = {f"{10**power:g}" if power < 4 else f"1e{power}": height(10**power) for power in powers}
    checks = list(dict.fromkeys(x.finding.group for x in points if x.finding.group))
    return Plot(
        stage, points, Counter(verdict(x.finding) for x in points), checks, first_wrong, height(LIMIT), ticks
    )


def verdict(finding: Finding) -> str:
    return (
        "pass" if finding.ok else "inconclusive" if finding.state in ("doubtful", "no evidence") else "fail"
    )
