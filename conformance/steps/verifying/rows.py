"""The order of a batch's rows must not matter, nor how they are split into micro-batches."""

import math
import random
from collections import defaultdict
from dataclasses import replace

import numpy as np

from conformance.frameworks.trial import CannotRun, Labels, Outcome, Trial
from conformance.results.finding import Finding
from conformance.steps.draft import Draft, restated
from conformance.steps.verifying.bench import LOSS, SINGLE, Bench, by_design, is_finite, wrong
from conformance.steps.verifying.layout import Arrays, inputs_of, micro_batches, row_count
from conformance.steps.verifying.slopes import judged
from conformance.tensors.tensor import Array

_MEAN_OF_MEANS = (
    "mean of means: micro-batches of unequal size or with unequal counts of valid labels get equal weights"
)
_REMEDY = "; divide each one's summed loss by the count of the whole batch"


def split(bench: Bench, draft: Draft) -> None:
    """Each label of a cross-entropy must weigh the same, whichever micro-batch or rank it is in."""
    if len(bench.eager.objectives) > 1 or bench.eager.passes * bench.runner.rank_count == 1:
        return
    for batch in range(len(bench.runner.loop.batches)):
        weighed = (bench.run(Trial(batch, surveyed=True)) if batch else bench.eager).survey.weighed
        for calls in _alike(bench.runner.gathered(weighed)):
            counts = [int((each.targets >= 0).sum()) for each in calls]
            weights = [each.weight or 0.0 for each in calls]
            if len(set(counts)) < 2:
                continue
            sigma = bench.eager.survey.unit * abs(weights[0])
            verdict = max(
                (judged(x, weights[0], sigma, "weight of a label") for x in weights), key=lambda x: x.score
            )
            message = "; ".join(
                f"each of {count:,} labels weighs {weight:.3g}"
                for count, weight in list(zip(counts, weights, strict=True))[:4]
            )
            draft.rows.append(
                restated(verdict.finding(), *(("agrees",) if verdict.ok else ("differs", message)))
            )
            if not verdict.ok:
                across = " (a rank is one)" if bench.runner.rank_count > 1 else ""
                draft.causes.append(("", _MEAN_OF_MEANS + across + _REMEDY))
                draft.notes.append(by_design("split", "rows"))
                return
        if draft.rows:
            return
        if not any(bench.runner.gathered(bool(weighed))):
            return
    draft.untested.append("micro-batches with unequal counts of labels, which these batches do not have")


def _alike(ranks: list[list[Labels]]) -> list[list[Labels]]:
    """The first cross-entropy of every backward pass, the second of every one, and so on."""
    found = defaultdict(list)
    for weighed in ranks:
        for number in {each.backward_pass for each in weighed}:
            own = [each for each in weighed if each.backward_pass == number]
            for place, each in enumerate(own):
                found[place, len(own)].append(each)
    return [[each for each in calls if each.weight is not None] for calls in found.values()]


def rows(bench: Bench, draft: Draft) -> None:
    parts = micro_batches(bench.runner.loop.batches[0], bench.eager.passes)
    trial, ground = bench.still
    edits = _reordered(parts, across=True)
    if not all(bench.runner.gathered(bool(edits))):
        raise CannotRun("the batch has no two rows that can change places")
    if not is_finite(ground):
        raise CannotRun("the step is not finite without its randomness")
    outcome = bench.run(replace(trial, edits=edits))
    found = bench.judged_still(outcome)
    if not wrong(found):
        draft.rows += found
        return
    if outcome.is_random:
        raise CannotRun("the step draws random numbers for each row")
    if any(bench.runner.gathered(any(len({len(x) for x in part.values()}) > 1 for part in parts))):
        raise CannotRun("the batch's arrays have first axes of different lengths")
    outcome = replace(outcome, grads={})
    is_split = bench.eager.passes > 1 or len(parts) > 1 or _runs_in_pieces(ground, parts)
    if not _rows_meet(bench, parts):
        cause = _MEAN_OF_MEANS + _REMEDY if is_split else "the loss weighs a row by its place in the batch"
        _fail(draft, found, cause)
    elif is_split:
        why = "BatchNorm" if bench.eager.survey.has_batch_norm else "the loss or the model"
        draft.untested.append(f"the split into micro-batches, as {why} lets the rows of one see each other")
        if len(parts) > 1 and all(bench.runner.gathered(bool(edits := _reordered(parts, across=False)))):
            outcome = bench.run(replace(trial, edits=edits))
            _mixed(bench, draft, parts, outcome, bench.judged_still(outcome))
    else:
        _mixed(bench, draft, parts, outcome, found)


def _mixed(bench: Bench, draft: Draft, parts: list[Arrays], outcome: Outcome, found: list[Finding]) -> None:
    """The rows of one pass see each other. Where that is not symmetric, is it the model's doing?"""
    if not wrong(found):
        draft.rows += found
        return
    trial, ground = bench.still
    if bench.eager.survey.has_routing:
        raise CannotRun("an expert's capacity may depend on it")
    modules = bench.runner.gathered(
        _first_to_mix(ground, outcome, SINGLE if trial.wide else bench.eager.survey.unit)
    )
    if (module := modules[0]) is None:
        raise CannotRun("the step pairs each row with others, as mixup or a contrastive loss does")
    draft.layer = module
    across = {path: np.roll(x, 1, 1) for part in parts for path, x in part.items() if x.ndim > 1}
    is_square = len({x.shape[1:2] for part in parts for x in part.values()}) == 1
    if across and is_square and not wrong(bench.judged_still(bench.run(replace(trial, edits=across)))):
        message = f"{module or 'the model'} takes the second axis for the rows"
        draft.doubt(
            "forward",
            "rows",
            message,
            f"if the first axis holds them, pass batch_first=True; {by_design('rows')}",
        )
    else:
        hint = "is batch_first missing, or does a view stand where a transpose should?"
        _fail(
            draft, found, f"{module or 'the model'} mixes the rows of a batch, so their order matters: {hint}"
        )


def _fail(draft: Draft, found: list[Finding], cause: str) -> None:
    draft.rows += found
    draft.causes.append(("", cause))
    draft.notes.append(by_design("rows"))


def _reordered(parts: list[Arrays], *, across: bool) -> Arrays:
    """Rows go to other micro-batches too, if those have the same shape."""
    shapes = {tuple(x.shape[1:] for x in part.values()) for part in parts}
    is_regular = all(len(x) == row_count(part) for part in parts for x in part.values())
    if len(parts) > 1 and across and len(shapes) == 1 and is_regular:
        ends = np.cumsum([row_count(part) for part in parts])
        edits: Arrays = {}
        for paths in zip(*parts, strict=True):
            joined = np.concatenate([part[path] for part, path in zip(parts, paths, strict=True)])
            edits |= zip(paths, np.split(joined[_order(len(joined))], ends[:-1]), strict=True)
        return edits
    return {
        path: x[_order(len(x))] for part in parts for path, x in part.items() if len(x) == row_count(part) > 1
    }


def _order(count: int) -> Array:
    """One cycle through all rows, so that each leaves its place, and no half stays together."""
    cycle = list(range(count))
    if count > 4:
        random.Random(count).shuffle(cycle)
    order = np.empty(count, int)
    order[cycle] = np.roll(cycle, 1)
    return order


def _runs_in_pieces(outcome: Outcome, parts: list[Arrays]) -> bool:
    """Several forward passes, whose losses are added up for one backward pass."""
    first = [tap for tap in outcome.taps if tap.module == outcome.taps[0].module]
    return len(first) > 1 and sum(len(tap.output) for tap in first) == sum(map(row_count, parts))


def _rows_meet(bench: Bench, parts: list[Arrays]) -> bool:
    """If the loss is a sum over rows, then changes to the inputs of two sets of rows add up."""
    trial, ground = bench.still

    def loss(*sets: bool) -> float:
        edits = {}
        for part in parts:
            inputs = part[path := inputs_of(part)]
            changed = inputs.copy()
            if inputs.dtype.kind in "iub":  # the first token alone, which keeps any count of padding
                changed.reshape(len(inputs), -1)[:, 0] = np.roll(
                    inputs.reshape(len(inputs), -1)[:, :2][:, -1], 1
                )
            else:
                changed = (inputs * 1.5).astype(inputs.dtype)
            chosen = np.isin(np.arange(len(inputs)) % 3 == 0, sets)
            edits[path] = np.where(chosen.reshape(-1, *[1] * (inputs.ndim - 1)), changed, inputs)
        return sum(each.loss for each in bench.run(replace(trial, edits=edits)).objectives)

    start = sum(each.loss for each in ground.objectives)
    sigma = SINGLE**2 * 2**8 * abs(start) if trial.wide else bench.spread(dropout=False)[LOSS]
    return not judged(loss(True, False) - loss(True), loss(False) - start, sigma).ok


def _first_to_mix(ground: Outcome, other: Outcome, unit: float) -> str | None:
    """The first module whose input has the same length in both orders, and whose output has not."""

    def is_same(first: float | None, second: float | None) -> bool:
        return first is None or second is None or judged(first, second, unit * abs(first)).ok

    for at, (one, two) in enumerate(zip(ground.taps, other.taps, strict=False)):
        has_same_input = is_same(one.input_norm, two.input_norm)
        if not (at or has_same_input):
            break
        if has_same_input and not is_same(*(math.sqrt(float((x.output**2).sum())) for x in (one, two))):
            return one.module
    return None
