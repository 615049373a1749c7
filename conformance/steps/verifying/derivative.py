"""Is the gradient the derivative of the loss?"""

import math
import re
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from conformance.frameworks.trial import Call, CannotRun, Outcome, Shift, Trial
from conformance.results.finding import LIMIT, Finding
from conformance.results.text import some
from conformance.spec.precision import SINGLE
from conformance.steps.draft import Draft, restated
from conformance.steps.verifying.anatomy import anatomy_of
from conformance.steps.verifying.bench import STEPS, Bench, by_design, wrong
from conformance.steps.verifying.locating import culprits
from conformance.steps.verifying.slopes import SIZES, Loss, Slope, judged, slope_of, trial_for

_SMALL = 1 << 25  # elements, of the weights and of what a step holds
_MOST_GROUPS = 24  # of layers, whose slopes are measured after a failure
_FIRST_GROUPS, _LATER_GROUPS = 16, 4
_KINDS = {
    "cut": "{} detaches a value that the loss depends on, so no gradient flows through it",
    "custom": "the backward of {} is not the derivative of its forward",
    "hook": "the hook that is added by {} changes the gradient",
    "grad": "{} has no create_graph=True, so the loss cannot train through its result",
    "": "the backward of {} is not its derivative here",
}


def derivative(bench: Bench, draft: Draft) -> None:
    if not (bench.eager.passes or bench.eager.returned is not None):
        draft.doubt("gradient", "slope", "the step has no backward() and returns no loss", "return the loss")
        return
    _check_step(bench, draft, 1, bench.eager)
    if wrong(draft.rows):
        return
    if bench.runner.size + bench.eager.survey.peak > _SMALL:
        draft.untested.append("the derivative after the first step, which is costly in a model of this size")
        return
    # A weight may warm up from zero, a cache may fill, and an optimizer may sit the first steps out.
    updates = bench.training.history.of("update")
    early = {each.name for each in updates if each.step == updates[0].step}
    step = next((each.step for each in updates if each.name not in early), STEPS)
    _check_step(bench, draft, step, bench.run(Trial(after=step - 1)))


def _check_step(bench: Bench, draft: Draft, step: int, ground: Outcome) -> None:
    for number, objective in enumerate(ground.objectives):
        own = frozenset(name for name in objective.params if not _is_declared(bench, name))
        if declared := sorted(objective.params - own):
            draft.untested.append(f"the derivative for {some(declared)}, as declared")
        if own and not wrong(draft.rows):
            _check_loss(bench, draft, Loss(step, number), own, ground)


def _is_declared(bench: Bench, name: str) -> bool:
    """A module's name declares the surrogates in it, and leaves its parameters to be checked."""
    return bench.declares(name) and not any(name.startswith(f"{each}.") for each in bench.deliberate)


def _measure(bench: Bench, loss: Loss, params: frozenset[str]) -> tuple[Slope, float]:
    """With its spread. A kink or a jump is met at one size and not the next. A fault is the same at all."""
    slopes: list[Slope] = []
    for size in SIZES:
        slopes.append(slope := slope_of(bench, loss, Shift(size, params)))
        apart = abs(slope.error - slopes[-2].error) if len(slopes) > 1 else math.inf
        if apart < math.inf and not judged(slope.error, 0.0, LIMIT * apart + slope.rounding).ok:
            break
        if len(slopes) == 2 and apart < slope.rounding:  # the same, but a smaller move would drown it
            larger = slope_of(bench, loss, Shift(4 * SIZES[0], params))
            if abs(larger.error - slopes[0].error) < slopes[0].rounding:
                return larger, slopes[0].rounding
        if judged(slope.error, 0.0, slope.rounding).ok:
            return slope, slope.rounding
    return slope, apart + slope.rounding


def _finding(slope: Slope, sigma: float, name: str, loss: Loss, is_alone: bool) -> Finding:
    # Where backward() is given gradients of its own, what it starts from is no loss.
    measured = [slope.measured, *([slope.returned] if is_alone and slope.returned is not None else [])]
    verdict = min(
        (judged(slope.predicted, x, sigma, name, loss.step) for x in measured), key=lambda x: x.score
    )
    if verdict.ok:
        return restated(verdict.finding(), "agrees")
    gap = abs(slope.error) / (slope.terms or abs(slope.measured))
    message = f"the gradient gives {slope.predicted:.7g} and the loss {slope.measured:.7g}"
    return restated(verdict.finding(), "differs", f"{message}: off by {gap:.2g} of its size")


def _by_layer(bench: Bench, draft: Draft, loss: Loss, params: frozenset[str], is_alone: bool) -> None:
    """The slopes of groups of neighbours. The last wrong one, which backward meets first, is split again."""
    anatomy, held = anatomy_of(bench, []), defaultdict(list)
    for param in params:
        held[anatomy.owners[param][0]].append(param)
    layers = [name for name in anatomy.order() if name in held]
    is_small = bench.runner.size + max(bench.runner.gathered(bench.eager.survey.peak)) <= _SMALL
    groups, left = _split(layers, _FIRST_GROUPS if is_small else _LATER_GROUPS), _MOST_GROUPS
    found: dict[tuple[str, ...], Finding] = {}
    while 0 < len(groups) <= left:
        left -= len(groups)
        for group in groups:
            slope, sigma = _measure(bench, loss, frozenset(x for layer in group for x in held[layer]))
            found[group] = _finding(slope, sigma, f"slope of {_span(group)}", loss, is_alone)
        if not (failing := [group for group in groups if not found[group].ok]):
            for group in groups if len(groups) < len(found) else ():  # too faint to show in its parts
                del found[group]
            break
        groups = _split(list(failing[-1]), _LATER_GROUPS) if len(failing[-1]) > 1 else []
    smallest = {layer: group for group in found for layer in group}
    for layer, group in smallest.items():
        draft.points.append((layer, found[group]))
        draft.joined[layer] = _span(group)


def _split(layers: list[str], count: int) -> list[tuple[str, ...]]:
    edges = sorted({len(layers) * at // count for at in range(count + 1)})
    return [tuple(layers[start:stop]) for start, stop in pairwise(edges)]


def _span(group: tuple[str, ...]) -> str:
    return f"{group[0]} to {group[-1]}" if len(group) > 1 else group[0]


def _check_loss(bench: Bench, draft: Draft, loss: Loss, params: frozenset[str], ground: Outcome) -> None:
    is_alone = len(ground.objectives) == 1
    name = "slope" if is_alone else f"slope of loss {loss.number + 1}"
    slope, sigma = _measure(bench, loss, params)
    if not (found := _finding(slope, sigma, name, loss, is_alone)).ok:
        draft.rows.append(found)
        _blame(bench, draft, *culprits(bench, loss, Shift(slope.size, params), slope))
        with suppress(CannotRun):
            _by_layer(bench, draft, loss, params, is_alone)
    elif LIMIT * sigma > slope.terms > 0 or not (slope.terms or slope.measured == 0):
        draft.doubt("gradient", name, "the loss is too rough to have a slope", by_design("derivative"))
    else:
        draft.rows.append(found)
        if bench.deliberate and (cut := sorted(params & ground.grads.keys() - slope.reached)):
            draft.untested.append(f"the derivative for {some(cut)}, which lie behind a declared surrogate")
        if sigma > slope.rounding:
            unseen = LIMIT * sigma / slope.terms
            draft.untested.append(f"errors below {unseen:.1g} of the gradient, as the loss has kinks")
        if is_alone and ground.passes:
            _reconcile(bench, draft, loss, slope, sigma)


def _reconcile(bench: Bench, draft: Draft, loss: Loss, slope: Slope, sigma: float) -> None:
    """The gradient is right for what was back-propagated. Is that the loss that the step returns?"""
    if slope.returned is None or slope.returned_loss is None:
        draft.untested.append("the loss that you report, as the step does not return it")
        return
    if judged(slope.predicted, slope.returned, sigma).ok:
        return
    factor = slope.loss / slope.returned_loss if slope.returned_loss else math.inf
    # The losses were taken a step away from where the slopes are, which blurs their ratio.
    if judged(slope.predicted, slope.returned * factor, sigma * max(factor, 1) + SINGLE * slope.terms).ok:
        if judged(factor, -1.0, bench.eager.survey.unit).ok:
            if not bench.declares("ascent"):
                draft.doubt("gradient", "loss", "the step maximises what it returns", by_design("ascent"))
            return
        bench.is_rescaled = True  # right if the gradients are scaled back, which is the clip's check to see
        return
    traced = bench.run(replace(trial_for(bench, loss, traced=True), shaken=frozenset()))
    terms = (x for each in traced.terms.values() for x in (*each, sum(each), statistics.fmean(each)))
    is_term = any(judged(traced.returned or 0.0, x, SINGLE * abs(x) / LIMIT).ok for x in terms)
    if any(bench.runner.gathered(is_term)) or bench.declares("loss"):
        draft.notes.append("the step returns a part of the loss that it trains on; the whole was checked")
        return
    values = f"{traced.returned:.6g}, but back-propagates {traced.objectives[0].loss:.6g}"
    if not slope.returned and slope.measured:
        draft.untested.append(f"the loss that you report: the step returns {values}")
        return
    cause = f"the step returns a loss of {values}: a term of the loss is reported and not trained"
    draft.fail("gradient", ["loss"], "the gradient is not the derivative of what the step returns", cause)
    draft.notes.append(by_design("loss"))


def _blame(bench: Bench, draft: Draft, param: str, calls: list[Call]) -> None:
    lead = f"the gradient of {param} is not the derivative of the loss"
    if not calls:
        hint = "a hook, or code between two backward passes, change it"
        if bench.runner.is_functional:
            hint = "the loss read it other than through the argument that is differentiated"
        draft.blame(f"{lead}. Does {hint}?")
        draft.notes.append(by_design(param))
        return
    draft.layer = calls[0].module or None
    places = {(call.op, call.line): call for call in reversed(calls)}
    for call in list(places.values())[-3:]:
        draft.blame(f"{lead}: {_KINDS[call.kind].format(call)}")
    labels = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", call.label) for call in calls)
    draft.notes.append(by_design(*labels) + ", as for a straight-through estimator or a target")
