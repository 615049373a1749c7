"""Judges the forward and backward passes as strongly as the records allow."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from conformance.comparing import patterns
from conformance.comparing.gaps import SINGLE
from conformance.comparing.layers import locate
from conformance.comparing.layouts import equal
from conformance.comparing.pairing import Pairing, narrowed
from conformance.comparing.passes import Passes
from conformance.comparing.plan import was_skipped
from conformance.comparing.verdict import RECORD_FINITE, Report, Row, State, Strength, restated, row
from conformance.comparing.views import view_of, widest
from conformance.judge.bound import LIMIT
from conformance.recording.profiles import distance, size_of
from conformance.recording.stored import Recording, Step
from conformance.recording.values import is_finite, is_zero
from conformance.weights.contents import some

_STAGES = ("forward", "gradient", "buffers")
_ADVICE: dict[Strength, str] = {
    "plain": "this may be rounding or a kink: record both sides in float64 (in PyTorch, with run.float64)",
    "float64 reference": "this may be rounding or a kink: record the candidate in float64, or another batch",
    "float64 pair": "this is the size of one float32 operation: look for a cast or a constant in float32",
}
_UNSEEN: dict[Strength, str] = {
    "plain": "faint faults of the forward and backward passes, such as a norm's eps; float64 shows them",
    "float64 reference": "faults near the reference's own rounding; a float64 candidate shows them",
}


def check_passes(reference: Recording, candidate: Recording, pairing: Pairing, report: Report) -> Strength:
    first, *later = zip(reference.steps, candidate.steps, strict=False)
    alike = [first, *takewhile(lambda pair: _start_alike(*pair, pairing), later)]
    skipped = [all(map(was_skipped, pair)) for pair in alike]
    # What both scalers threw away leaves no doubt, so long as another step has gradients to compare.
    spared = [is_skipped and not all(skipped) for is_skipped in skipped]
    strength = _check_step(reference, candidate, pairing, 1, report, spare_overflows=spared[0])
    for number, spare in enumerate(spared[1:], start=2):
        if not report.has("differs", *_STAGES):
            _check_step(reference, candidate, pairing, number, report, spare_overflows=spare)
    if len(alike) <= len(later):
        report.untested.append(
            f"forward, gradient and buffers from step {len(alike) + 1} on, where the weights have parted"
        )
    telling = spared.index(False) + 1  # the first step whose gradients count
    if all(map(is_zero, reference.steps[telling - 1].under("grad").values())):
        no_evidence = "zero in the reference, so no evidence"
        report.rows.append(row("gradient", "all", "doubtful", no_evidence, telling))
        report.advice.append(("gradient", "record a batch whose loss depends on the parameters"))
    report.untested += [_UNSEEN[strength]] if strength in _UNSEEN else []
    return strength


def check_later_steps(reference: Recording, candidate: Recording, pairing: Pairing, report: Report) -> None:
    """Once the weights have parted, values cannot be compared, but a number is still due."""
    judged = {each.step for each in report.rows if each.stage == "forward"}
    for number, (ours, theirs) in enumerate(zip(reference.steps, candidate.steps, strict=False), start=1):
        if number in judged:
            continue
        pairs = [("forward", "loss", ours.stored["loss"], theirs.stored["loss"])] + [
            ("buffers", name, x, theirs.after[name])
            for name, x in pairing.translate(ours.after).items()
            if name in candidate.manifest.buffers and is_finite(theirs.before[name])  # a mask never was
        ]
        for stage, name, expected, observed in pairs:
            if not is_finite(expected):
                report.rows.append(row(stage, name, "doubtful", "the reference's is not finite", number))
                report.advice.append((stage, RECORD_FINITE))
            elif not is_finite(observed):
                report.rows.append(row(stage, name, "differs", "not finite", number))


def _start_alike(ours: Step, theirs: Step, pairing: Pairing) -> bool:
    pairs = ((x, theirs.before[name]) for name, x in pairing.translate(ours.before).items())
    return all(equal(narrowed(x, other.dtype), narrowed(other, other.dtype)) for x, other in pairs)


def _check_step(
    reference: Recording,
    candidate: Recording,
    pairing: Pairing,
    number: int,
    report: Report,
    *,
    spare_overflows: bool,
) -> Strength:
    ours, theirs = view_of(reference.steps[number - 1]), view_of(candidate.steps[number - 1])
    our_wide, their_wide = widest(reference, number), widest(candidate, number)
    context = number, pairing, candidate.manifest.buffers
    is_twin = our_wide is not None and our_wide.step is not ours.step
    passes = Passes(*context, our_wide or ours, theirs, ours if is_twin else None)
    strength: Strength = "float64 reference" if is_twin else "plain"
    if our_wide and their_wide:
        own, passes, strength = passes, Passes(*context, our_wide, their_wide), "float64 pair"
        rows = passes.rows()
        # The pair settles all doubt, but the narrow run may have a fault of its own.
        if their_wide.step is not theirs.step:
            rows += [each for each in own.rows() if each.state == "differs" and all(x.ok for x in rows)]
    else:
        rows = passes.rows()
    for side, view in (("reference", ours), ("candidate", theirs)):
        if view.hides_cast:
            report.notes.append(f"the {side} has float64 weights and a float32 loss: a cast hides in it")

    if spare_overflows:
        rows = [each for each in rows if each.stage != "gradient" or each.gap is not None]
        report.untested.append(f"the gradients that overflowed in step {number}, which both sides skipped")
    rows = _with_patterns(rows, passes, reference, report)
    if any(each.state == "differs" and each.stage == "gradient" for each in rows):
        # Then the loss's small difference was no rounding.
        rows = _restate(rows, "doubtful", "differs", ["forward"])
    if not all(each.ok for each in rows):
        if not rows[0].ok:
            locate(passes, report)
        rows = _in_context(rows, ours.step, theirs.step, number, report)
        report.advice += [
            (each.stage, RECORD_FINITE if each.gap is None else _ADVICE[strength])
            for each in rows
            if each.state == "doubtful" and not ours.step.notes.dropout
        ]
    if faint := passes.faint_gradients():
        report.untested.append(f"gradients too small to tell from rounding: {some(faint)}")
    if not (ours.step.under("batch") and theirs.step.under("batch")):
        report.untested.append("whether the batches are the same; pass batch= on both sides")
    report.rows += rows
    return strength


def _with_patterns(rows: list[Row], passes: Passes, reference: Recording, report: Report) -> list[Row]:
    found = [*patterns.scaled(passes)]
    if rows[0].ok:  # the loss
        wrong = [each.tensor for each in rows if each.stage == "gradient" and not each.ok]
        found += [*patterns.detached(passes, reference, wrong), *patterns.statistics(passes)]
    report.causes += [(pattern.stage, pattern.cause) for pattern in found]
    proven = {(pattern.stage, name) for pattern in found for name in pattern.tensors}
    return [_proven(each) if (each.stage, each.tensor) in proven else each for each in rows]


def _proven(found: Row) -> Row:
    message = f"off by {found.gap:.2g} of its size, in a pattern that rounding does not make"
    return restated(found, "differs", message) if found.state != "differs" and found.gap else found


def _in_context(rows: list[Row], ours: Step, theirs: Step, number: int, report: Report) -> list[Row]:
    """Other data and dropout matter only once the passes are seen to differ."""
    if (batches := some(_other_batches(ours, theirs))) and not rows[0].ok:
        report.causes.append(("setup", f"the batches differ at step {number}: {batches}"))
        return [
            row("setup", "batch", "differs", f"{batches} has other values than the reference's", number),
            *rows,
        ]
    if ours.notes.dropout:
        report.causes += [
            (stage, f"dropout is live in the reference: {some(ours.notes.dropout)}") for stage in _STAGES
        ]
        report.advice += [(stage, "switch dropout off on both sides, and record again") for stage in _STAGES]
        return _restate(rows, "differs", "doubtful", _STAGES)
    if theirs.notes.dropout:
        report.causes.append(
            ("forward", f"dropout is live in the candidate only: {some(theirs.notes.dropout)}")
        )
    return rows


def _other_batches(ours: Step, theirs: Step) -> Iterator[str]:
    """The candidate's arrays that have the size of one of the reference's, and the values of none."""
    expected = [each.load() for each in ours.under("batch").values()]
    for name, stored in theirs.under("batch").items():
        found = stored.load()
        gaps = [distance(each, found) for each in expected if size_of(each) == size_of(found)]
        if gaps and min(gaps) > LIMIT * SINGLE:
            yield name


def _restate(rows: list[Row], old: State, new: State, stages: Iterable[str]) -> list[Row]:
    return [restated(each, new) if each.state == old and each.stage in stages else each for each in rows]
