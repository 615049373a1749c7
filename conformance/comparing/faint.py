"""Gradients far below the others.

One that should be zero, as a bias before a normalisation has, holds only rounding, so each is measured
against a floor. But one behind a layer scale is as small and is real, and Adam makes a full step of it.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from conformance.comparing.gaps import SINGLE, WIDE, Gap, limits
from conformance.comparing.pairing import owner
from conformance.comparing.passes import Passes
from conformance.comparing.patterns import FEWEST, common_factor
from conformance.comparing.verdict import Report, Row, State, restated
from conformance.judge.bound import LIMIT
from conformance.weights.contents import some


def with_faint(rows: list[Row], passes: Passes, report: Report) -> list[Row]:
    """Judges again, by its own size, each gradient that only the floor kept from failing."""
    found = dict(_states(passes, report))
    if noise := [name for name, state in found.items() if state == "agrees"]:
        report.untested.append(f"gradients too small to tell from rounding: {some(noise)}")

    def judged(each: Row) -> Row:
        state = found.get(each.tensor, "agrees") if each.stage == "gradient" else "agrees"
        if state == "agrees" or each.state == "differs":
            return each
        gap = passes.gradient_gaps[each.tensor].relative(0)
        message = f"far smaller than the other gradients, and off by {gap:.2g} of its own size"
        return replace(restated(each, state, message), gap=float(f"{gap:.3g}"))

    return list(map(judged, rows))


def _states(passes: Passes, report: Report) -> Iterator[tuple[str, State]]:
    bounds, floor = limits(passes.unit, kinks=True), passes.gradient_floor
    for name, gap in passes.gradient_gaps.items():
        if not (gap.rms < floor and bounds.differs < gap.relative(0) < math.inf):
            continue
        if gap.nonzero >= FEWEST and (factor := common_factor([gap])):
            if not common_factor(passes.gradient_gaps.values()):  # or one cause covers them all
                fact = f"the gradient of {name} is {factor:.4g} times the reference's"
                report.causes.append(("gradient", fact))
            yield name, "differs"
        elif own := passes.own_gradient_gaps.get(name):  # a float64 run shows whether it is rounding
            yield name, "differs" if gap.ee and own.relative(0) <= bounds.agrees else "agrees"
        elif passes.unit == WIDE and gap.rms < floor * SINGLE / LIMIT**4:
            yield name, "agrees"
        else:
            yield name, "agrees" if _cancels(name, gap, passes, floor) else "doubtful"


def _cancels(name: str, gap: Gap, passes: Passes, floor: float) -> bool:
    """Whether its module gets a far larger gradient. A scale on the output would shrink them all."""
    if not owner(name) and len(passes.observed.step.before[name].shape) > 1:
        return False
    kin = (each for other, each in passes.gradient_gaps.items() if owner(other) == owner(name))
    return any(
        each.size >= gap.size and each.rms >= min(floor, gap.rms / passes.forward_limits.agrees) > 0
        for each in kin
    )
