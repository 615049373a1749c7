"""What is wrong with a case's record, and the faults or the wrong setting under which it would pass."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.diagnosis.search import Knob, argument_knobs, diagnose, fitted, named
from conformance.diagnosis.what_if import WhatIf
from conformance.faults import FAULTS
from conformance.faults.fault import Fault
from conformance.judge import Judgement
from conformance.judge.elements import ByElement
from conformance.oracle.backward import after_backward
from conformance.results.finding import Finding
from conformance.spec import Array, Case, Data, Start
from conformance.spec.base import parts


@dataclass(frozen=True)
class Symptoms:
    run: WhatIf
    judgement: Judgement
    conventions: Sequence[Fault]  # that the judgement assumed
    excused: Collection[Finding]  # by known bugs

    @cached_property
    def first(self) -> list[ByElement]:
        """Those that fail in the earliest step."""
        failed = (c for c in self.judgement.comparisons if not c.ok and c.at.stage != "reference")
        wrong = [comparison for comparison in failed if comparison.finding() not in self.excused]
        return [comparison for comparison in wrong if comparison.at.step == wrong[0].at.step]

    def under(self, fault: Fault) -> list[ByElement]:
        return self.run.compared([*self.conventions, fault], self.first)

    def explained_by(self, fault: Fault) -> bool:
        # The full judgement is dear, so first see whether the fault even brings the numbers closer.
        if not self.first or _distance(self.under(fault)) > _distance(self.first) / 2:
            return False
        device = self.run.record[0].steps[0].result.device
        failures = self.run.judged([*self.conventions, fault], device).failures
        # That replicas differ has no score, and is no objection to a fault that makes them differ.
        scored = (f for f in failures if f.score is not None or f.stage == "setup")
        return all(finding.stage == "reference" or finding in self.excused for finding in scored)


def causes_of(symptoms: Symptoms) -> list[str]:
    """Every cause that explains all that is wrong: faults if any do, else values of one scalar."""
    if not symptoms.first:
        return []

    def scores(fault: Fault) -> Array:
        return np.concatenate([(c.error / c.scale).ravel() for c in symptoms.under(fault)])

    possible = symptoms.run.touching(FAULTS.values())
    faults = [(named(fault.name), fault) for fault in possible if fault not in symptoms.conventions]
    return diagnose([faults, fitted(_knobs(symptoms.run.case), scores)], symptoms.explained_by)


def _knobs(case: Case) -> Iterator[Knob[Fault]]:
    def scale_gradients(factor: float) -> Fault:
        return Fault(formulas={after_backward: lambda grads: {name: g * factor for name, g in grads.items()}})

    yield Knob("the gradients' scale", 1.0, 1.0, scale_gradients)
    yield from argument_knobs(part for part in parts(case) if not isinstance(part, Data | Start))


def _distance(comparisons: Sequence[ByElement]) -> float:
    return sum(comparison.score for comparison in comparisons)
