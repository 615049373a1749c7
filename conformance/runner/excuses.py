"""Which of a record's failures look as its known bugs say that they do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.diagnosis.what_if import WhatIf
from conformance.judge import Judgement
from conformance.judge.elements import Comparison
from conformance.oracle.expect.structure import named_state
from conformance.results.finding import LIMIT, Finding
from conformance.spec import Array
from conformance.spec.declarations import KnownBug, matches
from conformance.spec.precision import UNIT_ROUNDOFF

_FLOAT32_OVER_FLOAT64 = UNIT_ROUNDOFF["float32"] / UNIT_ROUNDOFF["float64"]


@dataclass(frozen=True)
class Excuses:
    bugs: list[KnownBug]  # those that showed
    excused: set[Finding]
    doubtful: list[KnownBug]  # they state no symptom, and no other bug accounts for what they name


def excuses(evidence: WhatIf, judgement: Judgement, bugs: Sequence[KnownBug]) -> Excuses:
    found = [(bug, covered) for bug in bugs if (covered := _covered(evidence, judgement, bug))]
    explained = {finding for bug, covered in found if bug.describes_tensors for finding in covered}
    return Excuses(
        [bug for bug, _ in found],
        {finding for _, covered in found for finding in covered},
        [bug for bug, covered in found if covered - explained],
    )


def _covered(evidence: WhatIf, judgement: Judgement, bug: KnownBug) -> set[Finding]:
    """The failures that show its symptom, and those that follow from these."""
    if bug.symptom == "float32" and evidence.case.precision != "float64":
        return set()  # the bound is float32's already, or wider
    if bug.symptom == "uncast":
        return {finding for finding in judgement.structural if _is_float32_output(evidence, finding)}
    wrong = [comparison for comparison in judgement.comparisons if not comparison.ok]
    hits = [
        comparison
        for comparison in wrong
        if comparison.stage != "reference"
        and matches(comparison.tensor, bug.tensors)
        and _shows(bug, comparison, _before(evidence, comparison))
    ]
    if not hits:
        return set()
    first, tensors = min(hit.step for hit in hits), {hit.tensor for hit in hits}

    def follows(comparison: Comparison) -> bool:
        if not (bug.symptom == "garbage" or _is_finite(comparison)):
            return False
        # The reference spans the whole first step, so it cannot hold if that was hit.
        if comparison.stage == "reference":
            return first <= 1 and (comparison.tensor != "loss" or "loss" in tensors)
        return bug.spoils_later_steps and comparison.step > first

    replicas = (
        finding
        for finding in judgement.structural
        if finding.stage == "update"
        and (finding.step or 0) >= first
        and (finding.tensor in tensors or (bug.spoils_later_steps and finding.step != first))
    )
    return {*(comparison.finding() for comparison in (*hits, *filter(follows, wrong))), *replicas}


def _shows(bug: KnownBug, comparison: Comparison, before: Array | None) -> bool:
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
        case "unchanged":
            return before is not None and bool((observed.astype(np.float64) == before)[wrong].all())
        case "float32":
            widened = replace(comparison, sigma=comparison.sigma * _FLOAT32_OVER_FLOAT64)
            return _is_finite(comparison) and widened.ok
    return _is_finite(comparison)


def _is_float32_output(evidence: WhatIf, finding: Finding) -> bool:
    if finding.tensor != "output" or not evidence.case.precision.endswith("autocast"):
        return False
    step = evidence.record[finding.rank or 0].steps[(finding.step or 1) - 1]
    return bool(step.result.output.dtype == np.float32)


def _is_finite(comparison: Comparison) -> bool:
    return bool(np.isfinite(comparison.error).all())


def _before(evidence: WhatIf, comparison: Comparison) -> Array | None:
    """What a tensor of the state held when the step began."""
    steps = evidence.record[comparison.rank or 0].steps[: max(comparison.step - 1, 0)]
    state = (steps[-1].resumed or steps[-1].state) if steps else evidence.inputs.state
    held = named_state(evidence.case, state).get(comparison.tensor)
    return held.astype(np.float64) if held is not None and held.shape == comparison.expected.shape else None
