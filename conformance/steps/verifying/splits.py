"""A term of the loss must weigh the same, whichever micro-batch or rank it is in."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from conformance.frameworks.trial import CannotRun, Outcome, Trial
from conformance.judge.elements import ByElement
from conformance.steps.draft import Draft, restated
from conformance.steps.verifying.bench import Bench, by_design
from conformance.steps.verifying.layout import Arrays, is_split, parts_of, row_count
from conformance.steps.verifying.slopes import judged

MEAN_OF_MEANS = (
    "mean of means: micro-batches of unequal size or with unequal counts of valid labels get equal weights; "
    "divide each one's summed loss by the count of the whole batch"
)
_UNDIVIDED = (
    "each micro-batch's mean loss counts in full, so the gradient grows with their number: divide by it"
)
_SUM_ERROR = 2.0**-20  # a weight is read as a sum over the classes


class _Share(NamedTuple):
    """What one micro-batch adds to one loss."""

    name: str
    terms: int
    weight: float
    sizes: tuple[float, ...]  # what else a mean may have been weighed by


def split(bench: Bench, draft: Draft) -> None:
    if len(bench.eager.objectives) > 1 or bench.eager.passes * bench.runner.rank_count <= 1:
        return
    obstacle = "its loss does not show what each term weighs"
    for batch in range(len(bench.runner.loop.batches)):
        outcome, parts = (
            bench.run(Trial(batch, surveyed=True)) if batch else bench.eager,
            parts_of(bench, batch),
        )
        losses = defaultdict(list)
        for key, share in (each for rank in bench.runner.gathered(_shares(outcome, parts)) for each in rank):
            losses[key].append(share)
        if not (losses := defaultdict(list, {key: own for key, own in losses.items() if len(own) > 1})):
            break
        for shares in losses.values():
            obstacle = _judge(bench, draft, shares, parts)
            if draft.causes:
                draft.notes.append(by_design("split", "rows"))
                return
        if draft.rows:
            return
    raise CannotRun(obstacle)


def _shares(outcome: Outcome, parts: list[Arrays]) -> list[tuple[tuple[int, int], _Share]]:
    """By their place in a backward pass. Where there are labels, other means are auxiliary."""
    has_labels = any(each.has_labels for each in outcome.survey.weighings)
    found = []
    for number in range(outcome.passes):
        own = [x for x in outcome.survey.weighings if (x.backward_pass, x.has_labels) == (number, has_labels)]
        rows = row_count(parts[number]) if len(parts) == outcome.passes else 0
        for place, (_, _, size, terms, weight) in enumerate(own):
            if weight is None:
                continue
            share = _Share("labels" if has_labels else "terms", terms, weight / outcome.scale, (size, rows))
            if rows and not has_labels and terms == size:  # images of other sizes may well weigh the same
                share = _Share("rows", rows, share.weight * terms / rows, ())
            found.append(((place, len(own)), share))
    return found


def _judge(bench: Bench, draft: Draft, shares: list[_Share], parts: list[Arrays]) -> str:
    """Returns why there is no finding, if there is none."""

    def evenness(values: Iterable[float]) -> ByElement:
        first, *others = values
        sigma = max(bench.eager.survey.unit, _SUM_ERROR) * abs(first)
        return max((judged(x, first, sigma, "weight of a label") for x in others), key=lambda x: x.score)

    totals = [each.weight * each.terms for each in shares]
    message = "; ".join(f"each of {x.terms:,} {x.name} weighs {x.weight:.3g}" for x in shares[:4])
    verdict = evenness(each.weight for each in shares)
    if len({each.terms for each in shares}) == 1:
        if evenness([1.0, *totals]).ok and _keeps_their_sum(bench) and is_split(bench, parts):
            draft.fail("gradient", ["weight of a label"], message, _UNDIVIDED)
        return "these batches have the same count of labels in each"
    if verdict.ok:
        draft.rows.append(restated(verdict.finding(), "agrees"))
        return ""
    sizes = [each for each in zip(*(share.sizes for share in shares), strict=False) if all(each)]
    means = [totals, *([x / y for x, y in zip(totals, each, strict=True)] for each in sizes)]
    means += [[x.weight * y for x, y in zip(shares, each, strict=True)] for each in sizes[:1]]
    if any(evenness(each).ok for each in means):
        draft.rows.append(restated(verdict.finding(), "differs", message))
        draft.causes.append(("", MEAN_OF_MEANS + (" (a rank is one)" if bench.runner.rank_count > 1 else "")))
    return "its labels have weights of their own"


def _keeps_their_sum(bench: Bench) -> bool:
    """And does not divide the gradients afterwards."""
    ratios = (x.handed_length / x.length for x in bench.training.handovers if x.length and not x.clip)
    is_kept = all(math.isclose(each, 1, rel_tol=1 / 16) for each in ratios if math.isfinite(each))
    return bench.eager.passes > 1 and is_kept and not bench.is_rescaled
