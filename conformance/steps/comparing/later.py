"""The steps that the two sides start from nearly the same weights, and are held to how nearly."""

import math
from collections.abc import Callable, Iterator
from functools import cache

from conformance.judge.norms import Gap, measure
from conformance.results.finding import LIMIT, STAGES, WORST, Finding, stated
from conformance.spec.precision import SINGLE
from conformance.steps.comparing.backward import in_context
from conformance.steps.comparing.bounds import Drift
from conformance.steps.comparing.paired_step import PairedStep
from conformance.steps.comparing.pairing import Pairing
from conformance.steps.comparing.plan import was_skipped
from conformance.steps.comparing.views import views_of
from conformance.steps.draft import RECORD_FINITE, Draft
from conformance.steps.recording.stored import RecordedStep, Recording
from conformance.tensors.dtypes import is_integer
from conformance.tensors.tensor import Tensors
from conformance.tensors.values import is_finite, norm

# Beyond these a gradient could be anything. A long run finds the directions that amplify its drift.
_MOST_DRIFT, _MOST_LATE_DRIFT = 2.0**-5, 2.0**-10
_EARLY_STEPS = 3


def check_later_steps(reference: Recording, candidate: Recording, pairing: Pairing, draft: Draft) -> None:
    first = max(each.step or 0 for each in draft.rows if each.stage == "forward") + 1
    numbers = range(first, min(len(reference.steps), len(candidate.steps)) + 1)
    if not numbers:
        return
    rows = list(_held(reference, candidate, pairing, numbers, draft))
    # An update that was not shown to be right may be all there is to a doubt.
    is_open = draft.has("doubtful", "update")
    draft.rows += [each for each in rows if not (is_open and each.state == "doubtful")]
    for number in numbers:
        if not draft.has("differs", *STAGES):
            ours, theirs = reference.steps[number - 1], candidate.steps[number - 1]
            _check_finite(ours, theirs, set(candidate.manifest.buffers), pairing, number, draft)


def _held(
    reference: Recording, candidate: Recording, pairing: Pairing, numbers: range, draft: Draft
) -> Iterator[Finding]:
    # Of the real runs, which may have met a kink that their float64 runs did not.
    rows = PairedStep(numbers[0] - 1, pairing, (), *views_of(reference, candidate, numbers[0] - 1)).rows()
    first_length = _length(reference.steps[0])
    for number in numbers:
        ours, theirs = reference.steps[number - 1], candidate.steps[number - 1]
        views = views_of(reference, candidate, number)
        weights = _weight_gaps(ours, theirs, pairing)
        unit, apart = max(view.unit for view in views), _drift(pairing.translate(ours.under("grad")), weights)
        # Near a minimum a gradient is what is left of large terms, and their rounding stays.
        shrunk = max(first_length / (_length(ours) or first_length or 1), 1)
        gaps = (each.gap or 0 for each in rows if each.stage == "gradient" and each.gap != WORST)
        worst = max(gaps, default=0)
        kink = worst if worst > math.sqrt(unit) else 0
        drift = Drift(max(apart, min(unit, SINGLE)) * shrunk, kink, reference.is_smooth)
        if not drift.weights <= (_MOST_DRIFT if number <= _EARLY_STEPS else _MOST_LATE_DRIFT):
            parted = f"the weights have parted by {apart:.2g} of their size"
            draft.untested.append(f"the loss and gradients from step {number} on, where {parted}")
            if number == 2 and not apart <= _MOST_DRIFT:
                draft.advice.append(("gradient", "record at a lower rate, or in more precision"))
                yield stated("gradient", "all", "doubtful", parted, number)
            return
        paired = PairedStep(number, pairing, (), *views, drift=drift)
        least = paired.limits(unit, kinks=True)
        if number == numbers[0] or drift.kink:
            draft.untested.append(f"differences below {least.agrees:.1g} of a gradient from step {number} on")
        is_skipped = was_skipped(ours) and was_skipped(theirs)
        rows = in_context(paired.rows(), paired, reference, candidate, draft, spare_overflows=is_skipped)
        if not (is_skipped or ours.notes.dropout):
            rows += _buffers(reference, candidate, paired, weights, least.differs)
        yield from rows
        if any(each.state == "differs" for each in rows):
            return


def _buffers(
    reference: Recording,
    candidate: Recording,
    paired: PairedStep,
    weights: Callable[[str], Gap],
    limit: float,
) -> Iterator[Finding]:
    """Against how far each has moved since the start."""
    ours, theirs, translate = paired.truth.step, paired.observed.step, paired.pairing.translate
    buffers, start = set(candidate.manifest.buffers), translate(reference.start)
    due = {name: x for name, x in translate(ours.after).items() if name in buffers}
    # A running mean follows the bias before it, which rounding alone steers.
    gaps = map(weights, (name for name in translate(ours.before) if due and name not in due))
    slack = LIMIT * max((math.sqrt(gap.dd / gap.size) for gap in gaps if gap.size), default=0)
    for name, expected in due.items():
        gap, moved = measure(expected, theirs.after[name]), measure(expected, start[name]).dd
        if (shape := theirs.after[name].shape) != expected.shape:
            yield stated(
                "buffers", name, "differs", f"has shape {shape}, not {expected.shape}", paired.number
            )
        elif math.isfinite(gap.ee) and math.isfinite(gap.dd):  # the others are seen to be finite, or masks
            scale = max(moved if math.isfinite(moved) else gap.ee, gap.ee / LIMIT**4)
            apart = gap.dd and math.sqrt(gap.dd / (scale or gap.dd))
            is_counter = is_integer(expected.dtype) and expected.size == 1
            is_off = apart > 0 if is_counter else apart > limit and gap.dd > gap.size * slack**2
            message = f"off by {apart:.2g} of how far it has moved" if is_off else ""
            yield stated("buffers", name, "differs" if is_off else "agrees", message, paired.number)


def _length(step: RecordedStep) -> float:
    """Of all its gradients; zero if they overflowed."""
    length = math.hypot(*map(norm, step.under("grad").values()))
    return length if math.isfinite(length) else 0.0


def _weight_gaps(ours: RecordedStep, theirs: RecordedStep, pairing: Pairing) -> Callable[[str], Gap]:
    """On demand, as a frozen weight need not be read."""
    expected = pairing.translate(ours.before)
    return cache(lambda name: measure(expected[name], theirs.before[name]))


def _drift(gradients: Tensors, weights: Callable[[str], Gap]) -> float:
    """The weights' relative distance, each tensor counting as much as the loss depends on it."""
    apart = whole = 0.0
    for name, gradient in gradients.items():
        if 0 < (length := norm(gradient)) < math.inf:
            gap = weights(name)
            apart, whole = apart + length**2 * gap.dd / gap.size, whole + length**2 * gap.ee / gap.size
    return apart and math.sqrt(apart / (whole or apart))


def _check_finite(
    ours: RecordedStep,
    theirs: RecordedStep,
    buffers: set[str],
    pairing: Pairing,
    number: int,
    draft: Draft,
) -> None:
    pairs = [("forward", "loss", ours.stored["loss"], theirs.stored["loss"])] + [
        ("buffers", name, x, theirs.after[name])
        for name, x in pairing.translate(ours.after).items()
        if name in buffers and is_finite(theirs.before[name])  # a mask never was
    ]
    for stage, name, expected, observed in pairs:
        if not is_finite(expected):
            draft.rows.append(stated(stage, name, "doubtful", "the reference's is not finite", number))
            draft.advice.append((stage, RECORD_FINITE))
        elif not is_finite(observed):
            draft.rows.append(stated(stage, name, "differs", "not finite", number))
