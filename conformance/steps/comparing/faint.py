"""Gradients far below the others, where no spread tells which of them are only rounding.

One that should be zero, as a bias before a normalisation has, holds only rounding, so each is measured
against a floor. But one behind a layer scale is as small and is real, and Adam makes a full step of it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from conformance.judge.norms import Gap
from conformance.results.finding import LIMIT, Agreement, Finding
from conformance.results.text import some
from conformance.spec.precision import SINGLE
from conformance.steps.comparing.bounds import unmeasured
from conformance.steps.comparing.paired_step import PairedStep
from conformance.steps.comparing.pairing import owner
from conformance.steps.comparing.patterns import FEWEST, common_factor
from conformance.steps.comparing.views import WIDE
from conformance.steps.draft import Draft, restated


def with_faint(rows: list[Finding], paired: PairedStep, draft: Draft) -> list[Finding]:
    """Judges again, by its own size, each gradient that only the floor kept from failing."""
    found = dict(_states(paired, draft))
    if noise := [name for name, state in found.items() if state == "agrees"]:
        draft.untested.append(f"gradients too small to tell from rounding: {some(noise)}")

    def judged(each: Finding) -> Finding:
        state = found.get(each.tensor, "agrees") if each.stage == "gradient" else "agrees"
        if state == "agrees" or each.state == "differs":
            return each
        gap = paired.gradient_gaps[each.tensor].relative(0)
        message = f"far smaller than the other gradients, and off by {gap:.2g} of its own size"
        return replace(restated(each, state, message), gap=float(f"{gap:.3g}"))

    return list(map(judged, rows))


def _states(paired: PairedStep, draft: Draft) -> Iterator[tuple[str, Agreement]]:
    bounds, floor = unmeasured(paired.unit, kinks=True), paired.gradient_floor
    is_one_cause = common_factor(paired.gradient_gaps.values())
    modules: dict[str, list[Gap]] = defaultdict(list)
    for name, gap in paired.gradient_gaps.items():
        modules[owner(name)].append(gap)
    for name, gap in paired.gradient_gaps.items():
        if (sigma := paired.sigma("gradient", name)) is not None:
            if 0 < gap.ee < (LIMIT * sigma) ** 2 and gap.rms < floor:
                yield name, "agrees"
            continue
        if not (gap.rms < floor and bounds.differs < gap.relative(0) < math.inf):
            continue
        if gap.nonzero >= FEWEST and (factor := common_factor([gap])):
            if not is_one_cause:
                fact = f"the gradient of {name} is {factor:.4g} times the reference's"
                draft.causes.append(("gradient", fact))
            yield name, "differs"
        elif paired.unit == WIDE and gap.rms < floor * SINGLE / LIMIT**4:
            yield name, "agrees"
        else:
            yield name, "agrees" if _cancels(name, gap, modules[owner(name)], paired, floor) else "doubtful"


def _cancels(name: str, gap: Gap, kin: list[Gap], paired: PairedStep, floor: float) -> bool:
    """Whether its module gets a far larger gradient. A scale on the output would shrink them all."""
    if not owner(name) and len(paired.observed.step.before[name].shape) > 1:
        return False
    return any(
        each.size >= gap.size and each.rms >= min(floor, gap.rms / math.sqrt(paired.unit)) > 0 for each in kin
    )
