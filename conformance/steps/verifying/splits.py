"""A term of the loss must weigh the same, whichever micro-batch or rank it is in."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from conformance.frameworks.trial import CannotRun, Outcome, Trial
from conformance.judge.elements import ByElement
from conformance.steps.draft import Draft, restated
from conformance.steps.verifying.bench import Bench, by_design, wrong
from conformance.steps.verifying.layout import Arrays, is_split, micro_batches, row_count
from conformance.steps.verifying.slopes import judged

MEAN_OF_MEANS = (
    "mean of means: micro-batches of unequal size or with unequal counts of valid labels get equal weights; "
    "divide each one's summed loss by the count of the whole batch"
)
_ADDED_UP = (
    "each micro-batch's mean loss counts in full, so the gradient grows with their number: divide by it"
)
SUMMED_OVER_DEVICES = (
    "it is a sum over the devices where a mean was meant. Use pmean; and in shard_map, which sums the "
    "gradient of a replicated parameter by itself, take it of the loss before differentiating"
)
_TWICE = "the loss is the mean over the whole batch, and is divided again by the number of {}"
_SUM_ERROR = 2.0**-20  # a weight is read as a sum over the classes


class _Share(NamedTuple):
    """What one micro-batch adds to one term of the loss."""

    name: str
    terms: int
    weight: float
    sizes: tuple[float, ...]  # what else a mean may have been weighed by
    is_sole: bool  # the loss is one cross-entropy, and so has no coefficient

    @property
    def total(self) -> float:
        return self.terms * self.weight


def split(bench: Bench, draft: Draft) -> None:
    if len(bench.eager.objectives) > 1 or bench.eager.passes * bench.runner.rank_count <= 1:
        return
    obstacle = "its loss does not show what each term weighs"
    for batch in range(len(bench.runner.loop.batches)):
        outcome = bench.run(Trial(batch, surveyed=True)) if batch else bench.eager
        parts = micro_batches(bench, batch)
        ranks = bench.runner.gathered(_shares(outcome, parts))
        terms = [[rank[place] for rank in ranks] for place in ranks[0] if all(place in x for x in ranks)]
        for term in terms:
            obstacle = _judge(bench, draft, term, parts)
            if wrong(draft.rows):
                draft.notes.append(by_design("split", "rows"))
                return
        if draft.rows:
            return
        if not terms:
            break
    raise CannotRun(obstacle)


def _shares(outcome: Outcome, parts: list[Arrays]) -> dict[int, list[_Share]]:
    """By their place in a backward pass. Where the labels show their weight, other means are auxiliary."""
    weighings = outcome.survey.weighings
    has_labels = any(x.has_labels for x in weighings) and all(
        x.weight or not x.terms for x in weighings if x.has_labels
    )
    found = defaultdict(list)
    for number in range(outcome.passes):
        own = [each for each in weighings if each.backward_pass == number]
        rows = row_count(parts[number]) if len(parts) == outcome.passes else 0
        for place, (_, _, size, count, weight) in enumerate(x for x in own if x.has_labels == has_labels):
            weight, is_sole = (weight or 0.0) / outcome.scale, has_labels and len(own) == 1
            if rows and not has_labels and count == size:  # images of other sizes may well weigh the same
                found[place].append(_Share("rows", rows, weight * count / rows, (), is_sole))
            else:
                found[place].append(
                    _Share("labels" if has_labels else "terms", count, weight, (size, rows), is_sole)
                )
    return {
        place: own
        for place, own in found.items()
        if len(own) == outcome.passes and all(x.weight for x in own)
    }


def _judge(bench: Bench, draft: Draft, ranks: list[list[_Share]], parts: list[Arrays]) -> str:
    """Returns why there is no finding, if there is none."""

    def evenness(values: Iterable[float]) -> ByElement:
        first, *others = values
        sigma = max(bench.eager.survey.unit, _SUM_ERROR) * abs(first)
        return max((judged(x, first, sigma, "weight of a label") for x in others), key=lambda x: x.score)

    shares = [each for rank in ranks for each in rank]
    message = "; ".join(f"each of {x.terms:,} {x.name} weighs {x.weight:.3g}" for x in shares[:4])
    verdict, totals = evenness(each.weight for each in shares), [each.total for each in shares]
    if verdict.ok:
        passes, whole = bench.eager.passes, sum(totals) / len(ranks)
        causes = {1 / len(ranks): _TWICE.format("ranks"), 1 / passes: _TWICE.format("micro-batches")}
        causes = (causes if shares[0].is_sole else {}) | {passes: _ADDED_UP}
        causes[bench.eager.devices] = f"each device's mean loss counts in full, so {SUMMED_OVER_DEVICES}"
        for cause in (text for due, text in causes.items() if due != 1 and evenness([due, whole]).ok):
            if _keeps_their_sum(bench) and (passes == 1 or is_split(bench, parts)):
                draft.fail("gradient", ["weight of a label"], message, cause)
                return ""
    if len({each.terms for each in shares}) == 1:
        return "these batches have the same count of labels in each"
    if verdict.ok:
        draft.rows.append(restated(verdict.finding(), "agrees"))
        return ""
    sizes = [each for each in zip(*(share.sizes for share in shares), strict=False) if all(each)]
    means = [totals, *([x / y for x, y in zip(totals, each, strict=True)] for each in sizes)]
    means += [[x.weight * y for x, y in zip(shares, each, strict=True)] for each in sizes[:1]]
    means += [[sum(each.total for each in rank) for rank in ranks]] if len(ranks) > 1 else []
    if any(evenness(each).ok for each in means):
        draft.rows.append(restated(verdict.finding(), "differs", message))
        draft.blame(
            MEAN_OF_MEANS
            + (" (a rank is one)" if len(ranks) > 1 else "")
            + (" (a device is one)" if bench.eager.devices > 1 else "")
        )
    return "its labels have weights of their own"


def _keeps_their_sum(bench: Bench) -> bool:
    """The step does not scale the gradients afterwards."""
    ratios = (x.handed_length / x.length for x in bench.training.handovers if x.length and not x.clip)
    is_kept = all(math.isclose(each, 1, rel_tol=1 / 16) for each in ratios if math.isfinite(each))
    return is_kept and not bench.is_rescaled
