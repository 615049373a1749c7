"""Which of a record's failures look as its known bugs say that they do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.diagnosis.what_if import WhatIf
from conformance.faults.fault import Fault
from conformance.judge import Judgement
from conformance.judge.elements import ByElement
from conformance.oracle.expect.structure import named_state
from conformance.results.finding import LIMIT, STAGES, Finding
from conformance.spec import Array
from conformance.spec.declarations import KnownBug, matches
from conformance.spec.precision import PRECISIONS, UNIT_ROUNDOFF

_FLOAT32_OVER_FLOAT64 = UNIT_ROUNDOFF["float32"] / UNIT_ROUNDOFF["float64"]


@dataclass(frozen=True)
class Reading:
    """A record, judged on the assumption that the framework has these faults."""

    faults: Sequence[Fault]
    judgement: Judgement
    bugs: list[KnownBug]  # those that showed
    doubtful: list[KnownBug]  # they state no symptom, and no other bug accounts for what they name
    excused: set[Finding]
    unexcused: list[Finding]


def match_known_bugs(
    run: WhatIf, faults: Sequence[Fault], judgement: Judgement, bugs: Sequence[KnownBug]
) -> Reading:
    found = [(bug, covered) for bug in bugs if (covered := _covered(run, judgement, bug))]
    explained = {finding for bug, covered in found if bug.describes_tensors for finding in covered}
    doubtful = [bug for bug, covered in found if covered - explained]
    excused = {finding for _, covered in found for finding in covered}
    unexcused = [finding for finding in judgement.failures if finding not in excused]
    return Reading(faults, judgement, [bug for bug, _ in found], doubtful, excused, unexcused)


def best_reading(readings: Iterable[Reading]) -> Reading:
    """The first that leaves nothing open, or else the one that leaves least."""
    tried = []
    for reading in readings:
        if not (reading.unexcused or reading.doubtful):
            return reading
        tried.append(reading)
    # One under which the state is malformed stops early, so its few failures mean nothing.
    return min(tried, key=lambda x: (any(f.stage == "setup" for f in x.unexcused), len(x.unexcused)))


def _covered(run: WhatIf, judgement: Judgement, bug: KnownBug) -> set[Finding]:
    """The failures that show its symptom, and those that follow from these."""
    if bug.symptom == "float32" and run.case.precision != "float64":
        return set()  # the bound is float32's already, or wider
    if bug.symptom == "uncast":
        return {finding for finding in judgement.structural if _is_float32_output(run, finding)}
    wrong = [comparison for comparison in judgement.comparisons if not comparison.ok]
    hits = [
        comparison
        for comparison in wrong
        if comparison.at.stage != "reference"
        and matches(comparison.at.tensor, bug.tensors)
        and _shows(bug, comparison, _before(run, comparison))
    ]
    if not hits:
        return set()
    first, tensors = min(hit.at.step for hit in hits), {hit.at.tensor for hit in hits}
    places = {(hit.at.step, hit.at.tensor) for hit in hits}

    def follows(comparison: ByElement) -> bool:
        if bug.symptom == "overflow":
            return _moment(comparison) >= min(map(_moment, hits))
        overflows_too = bug.symptom == "infinite" and comparison.at.tensor in tensors
        if not (bug.symptom == "garbage" or overflows_too or _is_finite(comparison)):
            return False
        # The reference spans the whole first step, so it cannot hold if that was hit.
        if comparison.at.stage == "reference":
            return first <= 1 and (comparison.at.tensor != "loss" or "loss" in tensors)
        weight = comparison.at.tensor.replace("average/", "param/", 1)  # an average takes in a wrong weight
        if weight != comparison.at.tensor and (comparison.at.step, weight) in places:
            return True
        return bug.spoils_later_steps and comparison.at.step > first

    replicas = (
        finding
        for finding in judgement.structural
        if finding.stage == "update"
        and (finding.step or 0) >= first
        and (finding.tensor in tensors or (bug.spoils_later_steps and finding.step != first))
    )
    return {*(comparison.finding() for comparison in (*hits, *filter(follows, wrong))), *replicas}


def _moment(comparison: ByElement) -> tuple[int, int]:
    return comparison.at.step, STAGES.index(comparison.at.stage)


def _shows(bug: KnownBug, comparison: ByElement, before: Array | None) -> bool:
    observed, wrong = comparison.observed, comparison.scores > LIMIT
    if observed is None or observed.shape != comparison.expected.shape:
        return False
    if bug.elements is not None and np.count_nonzero(wrong) > bug.elements:
        return False
    if bug.rows and not np.isin(np.atleast_1d(wrong).nonzero()[0], bug.rows).all():
        return False
    if bug.within is not None:
        due = np.abs(comparison.expected - (0 if before is None else before))
        if np.abs(comparison.error[wrong]).max() > bug.within * np.max(
            due, where=np.isfinite(due), initial=0
        ):
            return False
    match bug.symptom:
        case "garbage":
            return True
        case "infinite":
            return bool((observed == np.copysign(np.inf, comparison.expected))[wrong].all())
        case "overflow":
            return not np.isfinite(observed.astype(np.float64)[wrong]).any()
        case "unchanged":
            return before is not None and bool((observed.astype(np.float64) == before)[wrong].all())
        case "float32":
            spread = np.asarray(comparison.spread) * _FLOAT32_OVER_FLOAT64
            if comparison.at.step == 0:  # a state that was only set has no spread, and rounds once
                spread = np.abs(comparison.expected) * UNIT_ROUNDOFF["float32"]
            widened = replace(comparison, spread=spread)
            return _is_finite(comparison) and widened.ok
    return _is_finite(comparison)


def _is_float32_output(run: WhatIf, finding: Finding) -> bool:
    if finding.tensor != "output" or "16" not in PRECISIONS[run.case.precision].output:
        return False
    step = run.record[finding.rank or 0].steps[(finding.step or 1) - 1]
    return bool(step.result.output.dtype == np.float32)


def _is_finite(comparison: ByElement) -> bool:
    return bool(np.isfinite(comparison.error).all())


def _before(run: WhatIf, comparison: ByElement) -> Array | None:
    """What a tensor of the state held when the step began. A slot that is stored with a loss begins empty."""
    if comparison.at.step == 0 and np.any(comparison.spread):
        return None
    steps = run.record[comparison.at.rank or 0].steps[: max(comparison.at.step - 1, 0)]
    state = (steps[-1].resumed or steps[-1].state) if steps else run.inputs.state
    held = named_state(run.case, state).get(comparison.at.tensor)
    return held.astype(np.float64) if held is not None and held.shape == comparison.expected.shape else None
