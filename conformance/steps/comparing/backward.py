"""Judges the forward and backward passes as strongly as the records allow."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from conformance.judge.norms import Limits
from conformance.results.check import Strength
from conformance.results.finding import LIMIT, WORST, Agreement, Finding, stated
from conformance.results.text import some
from conformance.steps.comparing import patterns
from conformance.steps.comparing.faint import with_faint
from conformance.steps.comparing.layers import locate
from conformance.steps.comparing.paired_step import PairedStep
from conformance.steps.comparing.pairing import Pairing, narrowed
from conformance.steps.comparing.plan import was_skipped
from conformance.steps.comparing.thresholds import SINGLE
from conformance.steps.comparing.views import views_of, widest
from conformance.steps.draft import RECORD_FINITE, Draft, restated
from conformance.steps.recording.stored import RecordedStep, Recording
from conformance.tensors.values import equal, is_zero

_STAGES = ("forward", "gradient", "buffers")
_ADVICE: dict[Strength, str] = {
    "plain": "this may be rounding or a kink: record both sides in float64 (in PyTorch, with run.float64)",
    "float64 reference": "this may be rounding or a kink: record the candidate in float64, or another batch",
    "float64 pair": "look for a cast or a constant in float32, or record another batch",
}
_UNSEEN: dict[Strength, str] = {
    "plain": "faint faults of the forward and backward passes, such as a norm's eps; float64 shows them",
    "float64 reference": "faults near the reference's own rounding; a float64 candidate shows them",
}


def check_forward_backward(
    reference: Recording, candidate: Recording, pairing: Pairing, draft: Draft
) -> Strength:
    """At each step that both sides start from the same bits."""
    first, *later = zip(reference.steps, candidate.steps, strict=False)
    alike = [first, *takewhile(lambda pair: _start_alike(*pair, pairing), later)]
    skipped = [all(map(was_skipped, pair)) for pair in alike]
    # What both scalers threw away leaves no doubt, so long as another step has gradients to compare.
    spared = [is_skipped and not all(skipped) for is_skipped in skipped]
    strengths = []
    for number, spare in enumerate(spared, start=1):
        if number == 1 or not draft.has("differs", *_STAGES):
            strength, paired, rows = _best_evidence(reference, candidate, pairing, number, draft)
            draft.rows += in_context(
                rows, paired, reference, candidate, draft, strength, spare_overflows=spare
            )
            strengths.append(strength)
    telling = spared.index(False) + 1  # the first step whose gradients count
    if all(map(is_zero, reference.steps[telling - 1].under("grad").values())):
        no_evidence = "zero in the reference, so no evidence"
        draft.rows.append(stated("gradient", "all", "doubtful", no_evidence, telling))
        draft.advice.append(("gradient", "record a batch whose loss depends on the parameters"))
    draft.untested += [_UNSEEN[strengths[0]]] if strengths[0] in _UNSEEN else []
    return strengths[0]


def in_context(
    rows: list[Finding],
    paired: PairedStep,
    reference: Recording,
    candidate: Recording,
    draft: Draft,
    strength: Strength = "plain",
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
    if not all(each.ok for each in rows):
        if not rows[0].ok and number == 1:
            locate(paired, draft)
        rows = _with_data_and_dropout(rows, ours, theirs, number, draft)
        draft.advice += [
            (each.stage, RECORD_FINITE if each.gap is None else _ADVICE[strength])
            for each in rows
            if each.state == "doubtful" and not ours.notes.dropout
        ]
    if not (ours.batch and theirs.batch):
        draft.untested.append("whether the batches are the same; pass batch= on both sides")
    return rows


def _start_alike(ours: RecordedStep, theirs: RecordedStep, pairing: Pairing) -> bool:
    pairs = ((x, theirs.before[name]) for name, x in pairing.translate(ours.before).items())
    return all(equal(narrowed(x, other.dtype), narrowed(other, other.dtype)) for x, other in pairs)


def _best_evidence(
    reference: Recording, candidate: Recording, pairing: Pairing, number: int, draft: Draft
) -> tuple[Strength, PairedStep, list[Finding]]:
    ours, theirs = views_of(reference, candidate, number)
    for side, view in (("reference", ours), ("candidate", theirs)):
        if view.hides_cast:
            draft.notes.append(f"the {side} has float64 weights and a float32 loss: a cast hides in it")
    our_wide, their_wide = widest(reference, ours, number), widest(candidate, theirs, number)
    narrow = ours if our_wide and our_wide is not ours else None
    own = PairedStep(number, pairing, candidate.manifest.buffers, our_wide or ours, theirs, narrow)
    if not (our_wide and their_wide):
        return "float64 reference" if narrow else "plain", own, with_faint(own.rows(), own, draft)

    strength: Strength = "float64 pair"
    pair = replace(own, observed=their_wide, narrow=None)
    if _widened_on_other_cpus(reference, candidate):
        strength, pair = "float64 reference", replace(own, observed=their_wide.at_least(SINGLE))
    rows = with_faint(pair.rows(), pair, draft)
    if their_wide is not theirs and all(each.ok for each in rows):
        rows += _narrow_faults(own, reference, candidate, draft, near_kink=their_wide.step.notes.near_kink)
    return strength, pair, rows


def _widened_on_other_cpus(reference: Recording, candidate: Recording) -> bool:
    """Then seeded batches and constants may have differed in float32's last bit before they were widened."""
    are_widened = all(side.twin and side.twin.manifest.twin_of for side in (reference, candidate))
    return are_widened and reference.manifest.kernels != candidate.manifest.kernels


def _narrow_faults(
    own: PairedStep, reference: Recording, candidate: Recording, draft: Draft, *, near_kink: bool
) -> Iterator[Finding]:
    """A float64 run says nothing of code that only the real dtypes reach, so the real run is judged too."""
    for each in _with_patterns(with_faint(own.rows(), own, draft), own, reference, candidate, draft):
        if each.state == "agrees" or (each.state == "doubtful" and (each.gap or 0) <= math.sqrt(own.unit)):
            continue
        state: Agreement = "doubtful" if each.state == "doubtful" else "differs"
        usual = own.own_error(each.stage, each.tensor) if each.stage == "gradient" else None
        if state == "doubtful" and usual and own.unit > SINGLE:  # so many kinks that both sides have them
            state = Limits(LIMIT / 2 * usual, LIMIT * usual).state(each.gap or 0)
        elif state == "doubtful" and near_kink and each.stage == "gradient" and own.unit == SINGLE:
            draft.untested.append("the candidate's float32 gradients to better than a kink; it is near one")
            continue
        if state != "agrees":
            draft.causes.append(
                (each.stage, "the float64 runs agree, so look at code that depends on the dtype")
            )
            yield restated(each, state)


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
