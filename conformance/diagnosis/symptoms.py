"""What is wrong with a record, and whether a fault would account for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from conformance.diagnosis.what_if import WhatIf
from conformance.faults.fault import Fault
from conformance.judge import Judgement
from conformance.judge.elements import Comparison
from conformance.results.finding import Finding


@dataclass(frozen=True)
class Symptoms:
    evidence: WhatIf
    judgement: Judgement
    conventions: Sequence[Fault]
    excused: Callable[[Finding], bool]

    @cached_property
    def first(self) -> list[Comparison]:
        """Those that fail in the earliest step."""
        failed = (c for c in self.judgement.comparisons if not c.ok and c.stage != "reference")
        wrong = [comparison for comparison in failed if not self.excused(comparison.finding())]
        return [comparison for comparison in wrong if comparison.step == wrong[0].step]

    def under(self, fault: Fault) -> list[Comparison]:
        return self.evidence.compared([*self.conventions, fault], self.first)

    def explained_by(self, fault: Fault) -> bool:
        # The full judgement is dear, so first see whether the fault even brings the numbers closer.
        if not self.first or _distance(self.under(fault)) > _distance(self.first) / 2:
            return False
        device = self.evidence.record[0].steps[0].result.device
        failures = self.evidence.judged([*self.conventions, fault], device=device).failures
        # That replicas differ has no score, and is no objection to a fault that makes them differ.
        scored = (f for f in failures if f.score is not None or f.stage == "setup")
        return all(finding.stage == "reference" or self.excused(finding) for finding in scored)


def _distance(comparisons: Sequence[Comparison]) -> float:
    return sum(comparison.score for comparison in comparisons)
