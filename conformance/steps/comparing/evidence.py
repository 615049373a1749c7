"""Picks what a step is judged by: the float64 runs, a measured spread, or the real runs alone."""

from dataclasses import replace

from conformance.results.check import Strength
from conformance.results.finding import LIMIT, Finding
from conformance.spec.precision import SINGLE
from conformance.steps.comparing.bounds import GROSS, Bound, Drift
from conformance.steps.comparing.faint import with_faint
from conformance.steps.comparing.paired_step import PairedStep
from conformance.steps.comparing.pairing import Pairing
from conformance.steps.comparing.views import WIDE, View, view_of, views_of, widest
from conformance.steps.draft import Draft
from conformance.steps.recording.stored import Recording


def best_evidence(
    reference: Recording,
    candidate: Recording,
    pairing: Pairing,
    number: int,
    reach: float | None,
    draft: Draft,
) -> tuple[Strength, PairedStep, list[Finding]]:
    """`reach` is that of the first step's spread."""
    ours, theirs = views_of(reference, candidate, number)
    for side, view in (("reference", ours), ("candidate", theirs)):
        if view.hides_cast:
            draft.notes.append(f"the {side} has float64 weights and a float32 loss: a cast hides in it")
    our_wide, their_wide = widest(reference, ours, number), widest(candidate, theirs, number)
    narrow = ours if our_wide and our_wide is not ours else None
    bound = _bound(reference, candidate, theirs, pairing) if number == 1 else None
    own = PairedStep(number, pairing, candidate.manifest.buffers, our_wide or ours, theirs, narrow, bound)
    if reach and own.unit != WIDE:
        own = replace(own, drift=Drift(0.0, 0.0, reference.is_smooth, LIMIT * reach))
    blur = _constants_unit(reference, candidate) if number == 1 else 0.0
    if blur or not (our_wide and their_wide):
        own = replace(own, observed=theirs.at_least(blur))
        return "float64 reference" if narrow else "plain", own, with_faint(own.rows(), own, draft)
    pair = replace(own, observed=their_wide, narrow=None, bound=None)
    rows = with_faint(pair.rows(), pair, draft)
    if any(each.state == "differs" for each in rows) or not (bound or all(each.ok for each in rows)):
        return "float64 pair", pair, rows
    if their_wide is theirs and all(each.ok for each in rows):
        return "float64 pair", pair, rows
    # A float64 run says nothing of code that only the real dtypes reach, so the real run is judged too.
    real = with_faint(own.rows(), own, draft)
    if all(each.ok for each in rows):
        real = _beside_kink(real, own, draft) if their_wide.step.notes.near_kink else real
        cause = "the float64 runs agree, so look at code that depends on the dtype"
        draft.causes += [
            (each.stage, cause) for each in real if each.state == "differs" or (bound and not each.ok)
        ]
    return "float64 pair", own, real


def _bound(reference: Recording, candidate: Recording, theirs: View, pairing: Pairing) -> Bound | None:
    """The candidate's own counts only where the reference has none for so narrow a format."""
    unit = max(theirs.unit, candidate.spread.unit if candidate.spread else 0)
    if reference.spread and reference.spread.unit >= unit:
        return Bound(reference.spread, pairing.origins)
    is_covered = candidate.spread and candidate.spread.unit >= view_of(reference, 1).unit
    return Bound(candidate.spread) if candidate.spread and (is_covered or reference.twin) else None


def _constants_unit(*sides: Recording) -> float:
    """The roundoff of what was rounded before it was widened. Seeded batches differ between kinds of CPU."""
    are_widened = all(side.twin and side.twin.manifest.twin_of for side in sides)
    is_apart = are_widened and len({side.manifest.kernels for side in sides}) > 1
    return SINGLE if is_apart or any(x.spread and x.spread.has_narrow_constants for x in sides) else 0.0


def _beside_kink(rows: list[Finding], paired: PairedStep, draft: Draft) -> list[Finding]:
    """The float64 runs agree, and float32 may have taken another branch."""
    kept = [
        x
        for x in rows
        if not (x.stage == "gradient" and not x.ok and paired.unit == SINGLE and (x.gap or 1) <= GROSS)
    ]
    if len(kept) < len(rows):
        draft.untested.append("the candidate's float32 gradients to better than a kink; it is near one")
    return kept
