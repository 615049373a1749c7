"""Is the gradient the derivative of the loss?"""

import math
import re
import statistics
from collections.abc import Callable

from conformance.frameworks.trial import Call, Shift, Trial
from conformance.results.finding import LIMIT
from conformance.results.text import some
from conformance.steps.draft import Draft, restated
from conformance.steps.verifying.bench import SINGLE, Bench, by_design
from conformance.steps.verifying.locating import culprits
from conformance.steps.verifying.slopes import SIZES, Slope, judged, slope_of

_KINDS = {
    "cut": "{} detaches a value that the loss depends on, so no gradient flows through it",
    "custom": "the backward of {} is not the derivative of its forward",
    "hook": "the hook that is added by {} changes the gradient",
    "": "the backward of {} is not its derivative here",
}


def derivative(bench: Bench, draft: Draft) -> None:
    objectives = bench.eager.objectives
    if not (bench.eager.passes or bench.eager.returned is not None):
        draft.doubt(
            "gradient", "slope", "the step calls no backward() and returns no loss", "return the loss"
        )
        return
    for index, objective in enumerate(objectives):
        own = frozenset(name for name in objective.params if not _is_declared(bench, name))
        if declared := sorted(objective.params - own):
            draft.untested.append(f"the derivative for {some(declared)}, as declared")
        name = "slope" if len(objectives) == 1 else f"slope of loss {index + 1}"
        if own and not _holds(bench, draft, index, own, name, is_alone=len(objectives) == 1):
            return


def _is_declared(bench: Bench, name: str) -> bool:
    """A module's name declares the surrogates in it, and leaves its parameters to be checked."""
    return bench.declares(name) and not any(name.startswith(f"{each}.") for each in bench.deliberate)


def _holds(
    bench: Bench, draft: Draft, index: int, params: frozenset[str], name: str, *, is_alone: bool
) -> bool:
    slopes: list[Slope] = []

    def verdict(measured: Callable[[Slope], float]) -> tuple[Slope, float]:
        """A kink or a jump is met at one step size and not at the next. A fault is the same at all."""
        for count, size in enumerate(SIZES):
            if count == len(slopes):
                slopes.append(slope_of(bench, index, Shift(size, params), traced=bool(bench.deliberate)))
            latest = slopes[count]
            if judged(latest.predicted, measured(latest), latest.rounding).ok:
                return latest, latest.rounding
            if count:
                last = slopes[count - 1]
                apart = abs(latest.predicted - measured(latest) - last.predicted + measured(last))
                if not judged(latest.predicted, measured(latest), LIMIT * apart + latest.rounding).ok:
                    break
        return latest, apart + latest.rounding

    # Where backward() is given gradients of its own, what it starts from is no loss.
    slope, sigma = verdict(lambda each: each.measured)
    comparison = judged(slope.predicted, slope.measured, sigma, name)
    if not comparison.ok and is_alone and slope.returned is not None:
        other = judged(slope.predicted, slope.returned, sigma, name)
        comparison = other if other.ok else comparison
    if not comparison.ok:
        gap = abs(slope.predicted - slope.measured) / (slope.terms or abs(slope.measured))
        message = (
            f"the gradient gives {slope.predicted:.7g}, and the loss's own slope is {slope.measured:.7g}"
        )
        draft.rows.append(
            restated(comparison.finding(), "differs", f"{message}: off by {gap:.2g} of its size")
        )
        _blame(bench, draft, *culprits(bench, index, Shift(slope.size, params), slope))
        return False
    if LIMIT * sigma > slope.terms > 0 or not (slope.terms or slope.measured == 0):
        draft.doubt(
            "gradient", name, "the loss is too rough for its slope to be measured", by_design("derivative")
        )
        return True
    draft.rows.append(restated(comparison.finding(), "agrees"))
    if cut_off := sorted(params & bench.eager.grads.keys() - slope.reached) if bench.deliberate else []:
        draft.untested.append(f"the derivative for {some(cut_off)}, which lie behind a declared surrogate")
    if sigma > slope.rounding:
        draft.untested.append(
            f"errors below {LIMIT * sigma / slope.terms:.1g} of the gradient, as the loss has kinks"
        )
    if is_alone and bench.eager.passes:
        _reconcile(bench, draft, slope, sigma)
    return True


def _reconcile(bench: Bench, draft: Draft, slope: Slope, sigma: float) -> None:
    """The gradient is right for what was back-propagated. Is that the loss that the step returns?"""
    if slope.returned is None or slope.returned_loss is None:
        draft.untested.append("the loss that you report, as the step does not return it")
        return
    if judged(slope.predicted, slope.returned, sigma).ok:
        return
    factor = slope.loss / slope.returned_loss if slope.returned_loss else math.inf
    # The losses were taken a step away from where the slopes are, which blurs their ratio.
    if judged(slope.predicted, slope.returned * factor, sigma * max(factor, 1) + SINGLE * slope.terms).ok:
        bench.is_rescaled = True  # right if the gradients are scaled back, which is the clip's check to see
        return
    traced = bench.run(Trial(wide=True, traced=True, checkpointed=False))
    terms = (x for each in traced.terms.values() for x in (*each, sum(each), statistics.fmean(each)))
    is_term = any(judged(traced.returned or 0.0, x, SINGLE * abs(x) / LIMIT).ok for x in terms)
    if any(bench.runner.gathered(is_term)) or bench.declares("loss"):
        draft.notes.append("the step returns a part of the loss that it trains on; the whole was checked")
        return
    values = f"{bench.eager.returned:.6g}, but back-propagates {bench.eager.objectives[0].loss:.6g}"
    if not slope.returned and slope.measured:
        draft.untested.append(f"the loss that you report: the step returns {values}")
        return
    cause = f"the step returns a loss of {values}: a term of the loss is reported and not trained"
    draft.fail("gradient", ["loss"], "the gradient is not the derivative of what the step returns", cause)
    draft.notes.append(by_design("loss"))


def _blame(bench: Bench, draft: Draft, param: str, calls: list[Call]) -> None:
    lead = f"the gradient of {param} is not the derivative of the loss"
    if not calls:
        draft.causes.append(("", f"{lead}. Does a hook, or code between two backward passes, change it?"))
        draft.notes.append(by_design(param))
        return
    draft.layer = calls[0].module or None
    draft.causes += [("", f"{lead}: {_KINDS[call.kind].format(call)}") for call in calls[:3]]
    labels = (re.sub(r"(?<![^.])\d+(?=\.)", "*", call.label) for call in calls[:3])
    draft.notes.append(
        by_design(*dict.fromkeys(labels)) + ", as for a straight-through estimator or a target"
    )
