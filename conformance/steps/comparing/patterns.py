"""Differences with a shape. Rounding has none, so a pattern both proves a difference and names it."""

import math
from collections.abc import Collection, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from conformance.diagnosis.search import named
from conformance.judge.norms import Gap, measure
from conformance.results.finding import LIMIT
from conformance.results.text import some
from conformance.steps.comparing.paired_step import PairedStep
from conformance.steps.recording.stored import Recording
from conformance.tensors.dtypes import is_integer
from conformance.tensors.tensor import CHUNK, Array
from conformance.tensors.values import combined

FEWEST = 8  # elements, below which noise may fit a pattern


class Pattern(NamedTuple):
    stage: str
    tensors: Collection[str]  # that it proves to differ
    cause: str


def common_factor(gaps: Collection[Gap]) -> float | None:
    """What the expected values were multiplied by, if that explains nearly all of the difference."""
    ee, ed, dd = (sum(getattr(gap, part) for gap in gaps) for part in ("ee", "ed", "dd"))
    if not (0 < ee < math.inf and math.isfinite(dd)):
        return None
    factor, unexplained = 1 + ed / ee, math.sqrt(max(dd - ed * ed / ee, 0))
    return None if LIMIT * unexplained > math.sqrt(min(dd, factor**2 * ee)) else float(factor)


def scaled(paired: PairedStep) -> Iterator[Pattern]:
    """Every gradient is one multiple of the reference's."""
    factor, bounds = common_factor(paired.gradient_gaps.values()), paired.forward_limits
    if factor is None or abs(factor - 1) <= bounds.differs:
        return
    loss, expected = paired.observed.loss, paired.truth.loss
    if math.isclose(loss, factor * expected, rel_tol=abs(1 - factor) / max(abs(factor), 1) / LIMIT**2):
        yield Pattern("forward", ["loss"], _other_mean(loss / expected, paired))
    elif math.isclose(loss, expected, rel_tol=bounds.differs):
        fact = f"every gradient is {factor:.4g} times the reference's"
        cause = named("gradients-doubled") if math.isclose(factor, 2, rel_tol=bounds.differs) else fact
        yield Pattern("gradient", paired.gradient_gaps, cause)


def _other_mean(factor: float, paired: PairedStep) -> str:
    ratio = Fraction(factor).limit_denominator(1 << 10)
    is_ratio = math.isclose(ratio, factor, rel_tol=paired.forward_limits.agrees)
    fact = f"the loss and every gradient are {ratio if is_ratio else f'{factor:.5g}'} times the reference's"
    if 0 < factor < 1 and any(each.pads for each in paired.observed.step.batch.values()):
        return named("mean-over-ignored-labels", fact)
    return named("loss-summed", fact) if is_ratio and ratio > 1 and ratio.denominator == 1 else fact


def uncleared(paired: PairedStep, candidate: Recording) -> Iterator[Pattern]:
    """What each gradient has too much is what the step before left, clipped or not."""
    if all(
        gap.relative(paired.gradient_floor) <= paired.forward_limits.agrees
        for gap in paired.gradient_gaps.values()
    ):
        return
    due, found = paired.expected("gradient"), paired.observed.step.under("grad")
    old = candidate.steps[paired.number - 2].under("grad") if paired.number > 1 else {}
    names = old.keys() & due.keys() & found.keys()
    # Against the negative, since a factor of one would leave no difference to explain.
    factor = common_factor(
        [measure(old[name], combined(np.subtract, due[name], found[name])) for name in names]
    )
    if factor and factor < -paired.forward_limits.differs:
        yield Pattern(
            "gradient", names, "the gradients of the step before are still there: is zero_grad missing?"
        )


def partly_scaled(paired: PairedStep) -> Iterator[Pattern]:
    """Where drift has made the limits wide, some gradients are multiples of the reference's."""
    if not paired.drift:
        return
    factors = {
        name: common_factor([gap]) for name, gap in paired.gradient_gaps.items() if gap.nonzero >= FEWEST
    }
    least = paired.forward_limits.differs
    wrong = {
        name: factor
        for name, factor in factors.items()
        if factor and abs(factor - 1) > least and paired.gradient_gaps[name].rms >= paired.gradient_floor
    }
    if wrong:
        name, factor = next(iter(wrong.items()))
        others = f", and those of {len(wrong) - 1} more are multiples too" if len(wrong) > 1 else ""
        fact = f"the gradient of {name} is {factor:.4g} times the reference's{others}"
        yield Pattern("gradient", wrong, fact)


def detached(paired: PairedStep, reference: Recording, wrong: Collection[str]) -> Iterator[Pattern]:
    """The loss is right, and gradient is missing from some of the tensors."""
    gaps, tied = paired.gradient_gaps, set(reference.manifest.ties.values())
    cut_off = [name for name in wrong if gaps[name].lost and gaps[name].dd == gaps[name].ee]
    if cut_off:
        yield Pattern("gradient", cut_off, f"no gradient reaches {some(cut_off)}")
    elif any(gaps[name].lost for name in wrong) and all(
        tied.issuperset(paired.pairing.origins[name]) for name in wrong
    ):
        yield Pattern("gradient", wrong, named("tied-weight-detached", f"only {some(wrong)} differs"))


def statistics(paired: PairedStep) -> Iterator[Pattern]:
    """A running statistic follows new = old + momentum · (batch − old), with something else in one place."""
    found: dict[tuple[str, str], list[str]] = {}
    for name, expected in paired.expected("buffers").items():
        sides = expected, paired.observed.step.before[name], paired.observed.step.after[name]
        is_alike = len({each.shape for each in sides}) == 1
        if is_alike and FEWEST <= expected.size <= CHUNK and not is_integer(expected.dtype):
            right, old, new = (x.load().ravel().astype(np.float64) for x in sides)
            noise = LIMIT * max(paired.truth.unit, paired.observed.unit) * np.linalg.norm(right)
            if noise < np.linalg.norm(new - right) < math.inf and (kind := _statistic(old, right, new)):
                found.setdefault(kind, []).append(name)
    for (fault, fact), names in found.items():
        yield Pattern("buffers", names, named(fault, some(names)) if fault else f"{fact}: {some(names)}")


def _statistic(old: Array, right: Array, new: Array) -> tuple[str, str] | None:
    difference = new - right
    (speed,), by_speed = _regress(difference, right - old)
    (share, of_old), by_both = _regress(difference, right - old, old)
    if LIMIT * by_both > np.linalg.norm(difference):
        return None
    if by_speed <= 2 * by_both or LIMIT**4 * by_speed < np.linalg.norm(difference) * min(abs(speed), 1):
        # The catalogue's faults, at the momentum of 0.1 that PyTorch has by default.
        known = {
            "0": "running-statistics-stuck",
            "1.9": "running-statistics-twice",
            "9": "batchnorm-momentum-flipped",
        }
        times = f"{round(1 + speed, 4) + 0:g}"
        return known.get(
            times, ""
        ), f"another momentum, as statistics move {times} times as far as the reference's"
    # The biased variance is smaller by 1/n of momentum · batch, which is (right − old) + momentum · old.
    return ("biased-running-variance", "") if -0.51 < share < 0 < of_old / share <= 1.01 else None


def _regress(target: Array, *columns: Array) -> tuple[list[float], float]:
    """The coefficients, and the length of what they leave."""
    matrix = np.stack(columns, axis=1)
    coefficients = np.linalg.lstsq(matrix, target, rcond=None)[0]
    return list(map(float, coefficients)), float(np.linalg.norm(target - matrix @ coefficients))
