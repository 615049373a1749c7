"""The order of a batch's rows must not matter, even across micro-batches."""

import math
import random
from dataclasses import replace

import numpy as np

from conformance.frameworks.trial import CannotRun, Outcome
from conformance.results.finding import Finding, stated
from conformance.spec.precision import SINGLE
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import LOSS, Bench, Ground, by_design, is_finite, wrong
from conformance.steps.verifying.layout import (
    Arrays,
    inputs_of,
    is_split,
    is_time_first,
    micro_batches,
    row_count,
)
from conformance.steps.verifying.slopes import judged
from conformance.steps.verifying.splits import MEAN_OF_MEANS
from conformance.tensors.tensor import Array

_MIXES = "mixes the rows of a batch"


def rows(bench: Bench, draft: Draft) -> None:
    parts, ground = micro_batches(bench), bench.still()
    if any(bench.runner.gathered(any(map(is_time_first, parts)))):
        raise CannotRun("the batch has time on its first axis")
    if not all(bench.runner.gathered(bool(edits := _reordered(parts, across=True)))):
        raise CannotRun("the batch has no two rows that can change places")
    if not is_finite(ground.outcome):
        raise CannotRun("the step is not finite without its randomness")
    outcome = bench.varied(ground, edits)
    found, outcome = bench.judged_still(ground, outcome), replace(outcome, grads={})
    # Attention that has no positions takes rows for time, and still does not mind their order.
    has_rows = not wrong(found) or any(x.shape == (row_count(parts[0]),) for x in parts[0].values())
    if module := bench.runner.gathered(_takes_rows_for_time(ground.outcome, parts) if has_rows else "")[0]:
        draft.layer = module
        draft.fail(
            "forward", [module], "takes the rows for time", f"{module} {_MIXES}: pass batch_first=True"
        )
        draft.points.append((module, draft.rows[-1]))
        draft.notes.append(by_design("rows"))
    elif not wrong(found):
        draft.rows += found
    elif outcome.is_random:
        raise CannotRun("the step draws random numbers for each row")
    elif any(bench.runner.gathered(any(len({len(x) for x in part.values()}) > 1 for part in parts))):
        raise CannotRun("the batch's arrays have first axes of different lengths")
    else:
        _explain(bench, draft, parts, outcome, found)


def _explain(bench: Bench, draft: Draft, parts: list[Arrays], outcome: Outcome, found: list[Finding]) -> None:
    ground, has_pieces = bench.still(), bench.eager.passes > 1 or is_split(bench, parts)
    if not _rows_meet(bench, ground, parts):
        draft.layer = None if has_pieces else _first_to_mix(ground.outcome, outcome, bench.unit_of(ground))
        by_place = f"{draft.layer or 'the step'} treats a row by its place: is a part of it not in the batch?"
        _fail(draft, found, MEAN_OF_MEANS if has_pieces else by_place)
    elif has_pieces:
        why = "BatchNorm" if bench.eager.survey.has_batch_norm else "the loss or the model"
        draft.untested.append(f"the split into micro-batches, as {why} lets the rows of one see each other")
        if len(parts) > 1 and all(bench.runner.gathered(bool(edits := _reordered(parts, across=False)))):
            outcome = bench.varied(ground, edits)
            _mixed(bench, draft, parts, outcome, bench.judged_still(ground, outcome))
    else:
        _mixed(bench, draft, parts, outcome, found)


def _mixed(bench: Bench, draft: Draft, parts: list[Arrays], outcome: Outcome, found: list[Finding]) -> None:
    """The rows of one pass see each other. Where that is not symmetric, is it the model's doing?"""
    if not wrong(found):
        draft.rows += found
        return
    if bench.eager.survey.has_routing:
        raise CannotRun("an expert's capacity may depend on it")
    ground = bench.still()
    draft.layer = bench.runner.gathered(_first_to_mix(ground.outcome, outcome, bench.unit_of(ground)))[0]
    if draft.layer is None:
        raise CannotRun("the step pairs each row with others, as mixup or a contrastive loss does")
    module = draft.layer or "the model"
    across = {path: np.roll(x, 1, 1) for part in parts for path, x in part.items() if x.ndim > 1}
    is_square = len({x.shape[1:2] for part in parts for x in part.values()}) == 1
    if across and is_square and not wrong(bench.judged_still(ground, bench.varied(ground, across))):
        advice = f"if the first axis holds them, pass batch_first=True; {by_design('rows')}"
        draft.doubt("forward", "rows", f"{module} takes the second axis for the rows", advice)
    else:
        _fail(draft, found, f"{module} {_MIXES}: is batch_first missing, or is a view meant as a transpose?")


def _fail(draft: Draft, found: list[Finding], cause: str) -> None:
    draft.rows += found
    if draft.layer:
        draft.points.append((draft.layer, stated("forward", f"output of {draft.layer}", "differs", cause)))
    draft.blame(cause)
    draft.notes.append(by_design("rows"))


def _takes_rows_for_time(outcome: Outcome, parts: list[Arrays]) -> str:
    rows, inputs = row_count(parts[0]), parts[0][inputs_of(parts[0])]
    if outcome.passes > len(parts):  # the model gets fewer rows, and we cannot tell how many
        return ""
    for tap in (each for each in outcome.taps if each.time_first):
        time, width, _ = tap.time_first
        if time == rows != width and (inputs.shape[1:2] == (width,) or width % rows):
            return tap.module or "the model"
        break
    return ""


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
    by_row = ((path, x) for part in parts for path, x in part.items() if len(x) == row_count(part) > 1)
    return {path: x[_order(len(x))] for path, x in by_row}


def _order(count: int) -> Array:
    """One cycle through all rows, so that each leaves its place, and no half stays together."""
    cycle = list(range(count))
    if count > 4:
        random.Random(count).shuffle(cycle)
    order = np.empty(count, int)
    order[cycle] = np.roll(cycle, 1)
    return order


def _rows_meet(bench: Bench, ground: Ground, parts: list[Arrays]) -> bool:
    """If the loss is a sum over rows, then changes to the inputs of two sets of rows add up."""

    def loss(*sets: bool) -> float:
        edits = {}
        for part in parts:
            inputs = part[path := inputs_of(part)]
            chosen = np.isin(np.arange(len(inputs)) % 3 == 0, sets)
            edits[path] = np.where(chosen.reshape(-1, *[1] * (inputs.ndim - 1)), _altered(inputs), inputs)
        return sum(each.loss for each in bench.varied(ground, edits).objectives)

    start = sum(each.loss for each in ground.outcome.objectives)
    sigma = SINGLE**2 * 2**8 * abs(start) if ground.trial.wide else bench.spread(dropout=False)[LOSS]
    return not judged(loss(True, False) - loss(True), loss(False) - start, sigma).ok


def _altered(inputs: Array) -> Array:
    """Of tokens only the first, which keeps any count of padding."""
    if inputs.dtype.kind not in "iub":
        return (inputs * 1.5).astype(inputs.dtype)
    flat = inputs.reshape(len(inputs), -1).copy()
    flat[:, 0] = np.roll(flat[:, :2][:, -1], 1)
    return flat.reshape(inputs.shape)


def _first_to_mix(ground: Outcome, other: Outcome, unit: float) -> str | None:
    """The first module whose input has the same length in both orders, and whose output has not."""

    def is_same(first: float | None, second: float | None) -> bool:
        return first is None or second is None or judged(first, second, unit * abs(first)).ok

    modules = ([tap for tap in each.taps if tap.module is not None] for each in (ground, other))
    first = None  # to differ; the one that mixes is that, or holds it
    for at, (one, two) in enumerate(zip(*modules, strict=False)):
        has_same_input = is_same(one.input_norm, two.input_norm)
        if not (at or has_same_input):
            break
        if not is_same(*(math.sqrt(float((x.output**2).sum())) for x in (one, two))):
            first = first or f"{one.module}."
            if has_same_input and (not one.module or first.startswith(f"{one.module}.")):
                return str(one.module)
    return None
