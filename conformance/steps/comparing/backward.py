"""Judges the forward and backward passes as strongly as the records allow."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from conformance.results.check import Strength
from conformance.results.finding import LIMIT, WORST, Agreement, Finding, Place, stated
from conformance.results.text import some
from conformance.steps.comparing import patterns
from conformance.steps.comparing.bounds import unmeasured
from conformance.steps.comparing.evidence import best_evidence
from conformance.steps.comparing.layers import anatomy_of, locate
from conformance.steps.comparing.paired_step import PairedStep
from conformance.steps.comparing.pairing import Pairing, narrowed
from conformance.steps.comparing.plan import was_skipped
from conformance.steps.comparing.views import WIDE
from conformance.steps.draft import RECORD_FINITE, Draft, restated
from conformance.steps.recording.stored import RecordedStep, Recording
from conformance.tensors.values import equal, is_zero

_STAGES = ("forward", "gradient", "buffers")
_MEASURE = (
    "this may be rounding or a kink. To measure how far those reach, record the {} again with "
    "`run.float64(train_step, ...)` before its first step"
)
_LATER = "a spread is measured for the first step only: to judge step {}, start both recordings there"
_KINK = "this batch is so near a kink that rounding could do this: record another"
_CAST = "look for a cast or a constant in float32, or record another batch"


def check_forward_backward(
    reference: Recording, candidate: Recording, pairing: Pairing, draft: Draft
) -> Strength:
    """At each step that both sides start from the same bits."""
    first, *later = zip(reference.steps, candidate.steps, strict=False)
    alike = [first, *takewhile(lambda pair: _start_alike(*pair, pairing), later)]
    skipped = [all(map(was_skipped, pair)) for pair in alike]
    # What both scalers threw away leaves no doubt, so long as another step has gradients to compare.
    spared = [is_skipped and not all(skipped) for is_skipped in skipped]
    reach = None
    for number, spare in enumerate(spared, start=1):
        if number == 1 or not draft.has("differs", *_STAGES):
            found, paired, rows = best_evidence(reference, candidate, pairing, number, reach, draft)
            draft.rows += (
                rows := in_context(rows, paired, reference, candidate, draft, spare_overflows=spare)
            )
            if number == 1:
                strength, reach = found, paired.reach()
                draft.untested += _unseen(paired, rows, draft)
            elif paired.drift:
                least = paired.limits(paired.unit, kinks=True).agrees
                draft.untested.append(f"differences below {least:.1g} of a gradient after the first step")
    telling = spared.index(False) + 1  # the first step whose gradients count
    if all(map(is_zero, reference.steps[telling - 1].under("grad").values())):
        no_evidence = "zero in the reference, so no evidence"
        draft.rows.append(stated("gradient", "all", "doubtful", no_evidence, telling))
        draft.advice.append(("gradient", "record a batch whose loss depends on the parameters"))
    return strength


def _unseen(paired: PairedStep, rows: list[Finding], draft: Draft) -> list[str]:
    """How large a difference would have passed."""
    if not all(each.ok for each in rows):
        return []
    if (reach := paired.reach()) is None:
        return [f"differences below {unmeasured(paired.unit).agrees:.1g} of a tensor's size"]
    if reach >= 1:
        message = "rounding alone could move the gradients by their whole size"
        draft.doubt("gradient", "all", message, "compare the two in more precision, or on a larger batch")
    loss = LIMIT * ((paired.sigma("forward", "loss") or 0) + paired.unit * abs(paired.truth.loss))
    return [f"differences below {reach:.1g} of the gradients and {loss:.1g} in the loss, as rounding may do"]


def in_context(
    rows: list[Finding],
    paired: PairedStep,
    reference: Recording,
    candidate: Recording,
    draft: Draft,
    *,
    spare_overflows: bool,
) -> list[Finding]:
    """A step's rows, with what patterns and circumstances say of them."""
    number = paired.number
    ours, theirs = reference.steps[number - 1], candidate.steps[number - 1]
    if spare_overflows:
        rows = [each for each in rows if each.stage != "gradient" or each.gap not in (None, WORST)]
        draft.untested.append(f"the gradients that overflowed in step {number}, which both sides skipped")
    rows = _with_patterns(rows, paired, reference, candidate, draft)
    if any(each.state == "differs" and each.stage == "gradient" for each in rows):
        # Then the loss's small difference was no rounding.
        rows = _restate(rows, "doubtful", "differs", ["forward"])
    unscored = (Place(x.stage, x.tensor, number) for x in rows if x.score is None and x.gap is not None)
    draft.agreeing |= {at: paired.agreeing(at) for at in unscored}
    if number == 1:
        rows += locate(paired, rows, anatomy_of(reference, candidate, paired.pairing).order(), draft)
    if not all(each.ok for each in rows):
        rows = _with_data_and_dropout(rows, ours, theirs, number, draft)
        draft.advice += [
            (each.stage, RECORD_FINITE if each.gap is None else _advice(paired))
            for each in rows
            if each.state == "doubtful" and not ours.notes.dropout
        ]
    if not (ours.batch and theirs.batch):
        draft.untested.append("whether the batches are the same; pass batch= on both sides")
    return rows


def _start_alike(ours: RecordedStep, theirs: RecordedStep, pairing: Pairing) -> bool:
    pairs = ((x, theirs.before[name]) for name, x in pairing.translate(ours.before).items())
    return all(equal(narrowed(x, other.dtype), narrowed(other, other.dtype)) for x, other in pairs)


def _advice(paired: PairedStep) -> str:
    """What would settle a doubt."""
    if paired.bound:
        return _KINK
    if paired.unit == WIDE:
        return _CAST
    if paired.drift:
        return _LATER.format(paired.number)
    is_narrower = paired.observed.unit > (paired.narrow or paired.truth).unit
    return _MEASURE.format("candidate" if is_narrower else "reference")


def _with_patterns(
    rows: list[Finding], paired: PairedStep, reference: Recording, candidate: Recording, draft: Draft
) -> list[Finding]:
    found = (
        [*patterns.uncleared(paired, candidate)]
        or [*patterns.scaled(paired)]
        or [*patterns.partly_scaled(paired)]
    )
    if rows[0].ok:  # the loss
        wrong = [each.tensor for each in rows if each.stage == "gradient" and not each.ok]
        found += [*patterns.detached(paired, reference, wrong), *patterns.statistics(paired)]
    draft.causes += [(pattern.stage, pattern.cause) for pattern in found]
    proven = {(pattern.stage, name) for pattern in found for name in pattern.tensors}
    return [_proven(each) if (each.stage, each.tensor) in proven else each for each in rows]


def _proven(found: Finding) -> Finding:
    message = f"off by {found.gap:.2g} of its size, in a pattern that rounding does not make"
    return restated(found, "differs", message) if found.state != "differs" and found.gap else found


def _with_data_and_dropout(
    rows: list[Finding], ours: RecordedStep, theirs: RecordedStep, number: int, draft: Draft
) -> list[Finding]:
    """Other data and dropout matter only once the passes are seen to differ."""
    if (batches := some(_other_batches(ours, theirs))) and not rows[0].ok:
        draft.causes.append(("setup", f"the batches differ at step {number}: {batches}"))
        return [
            stated("setup", "batch", "differs", f"{batches} has other values than the reference's", number),
            *rows,
        ]
    if ours.notes.dropout:
        draft.causes += [
            (stage, f"dropout is live in the reference: {some(ours.notes.dropout)}") for stage in _STAGES
        ]
        draft.advice += [(stage, "switch dropout off on both sides, and record again") for stage in _STAGES]
        return _restate(rows, "differs", "doubtful", _STAGES)
    if theirs.notes.dropout:
        draft.causes.append(
            ("forward", f"dropout is live in the candidate only: {some(theirs.notes.dropout)}")
        )
    return rows


def _other_batches(ours: RecordedStep, theirs: RecordedStep) -> Iterator[str]:
    """The candidate's arrays that have the size of one of the reference's, and the values of none."""
    for name, found in theirs.batch.items():
        rivals = [each for each in ours.batch.values() if each.size == found.size]
        if rivals and not any(map(found.matches, rivals)):
            yield name


def _restate(rows: list[Finding], old: Agreement, new: Agreement, stages: Iterable[str]) -> list[Finding]:
    return [restated(each, new) if each.state == old and each.stage in stages else each for each in rows]
