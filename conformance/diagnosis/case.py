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
        """Those that fail in the earliest step. The reference counts only if it alone shows the fault."""
        failed = [c for c in self.judgement.comparisons if not c.ok and c.finding() not in self.excused]
        wrong = [c for c in failed if c.at.stage != "reference"]
        if not wrong and not self.excused:  # against the oracle, since the stored values may be at fault
            wrong = [c for c in self.run.compared(self.conventions, failed) if not c.ok]
        return [comparison for comparison in wrong if comparison.at.step == wrong[0].at.step]

    @cached_property
    def suspects(self) -> list[Fault]:
        return [fault for fault in self.run.touching(FAULTS.values()) if fault not in self.conventions]

    def under(self, fault: Fault) -> list[ByElement]:
        return self.run.compared([*self.conventions, fault], self.first)

    def given(self, fault: Fault) -> "Symptoms":
        """What is still wrong once this fault is assumed."""
        faults, device = [*self.conventions, fault], self.run.record[0].steps[0].result.device
        return Symptoms(self.run, self.run.judged(faults, device), faults, self.excused)

    def explained_by(self, fault: Fault) -> bool:
        # The full judgement is dear, so first see whether the fault even brings the numbers closer.
        if not self.first or not (
            fault.rounding_only or _distance(self.under(fault)) <= _distance(self.first) / 2
        ):
            return False
        # That replicas differ has no score, and is no objection to a fault that makes them differ.
        scored = (
            f for f in self.given(fault).judgement.failures if f.score is not None or f.stage == "setup"
        )
        return all(finding.stage == "reference" or finding in self.excused for finding in scored)


def causes_of(symptoms: Symptoms) -> list[str]:
    """Every cause that explains all that is wrong: faults if any do, else values of one scalar.

    Then come faults that only round more, which fit many a small error, and last two causes together.
    """
    return (_single_causes(symptoms) or _two_causes(symptoms)) if symptoms.first else []


def _single_causes(symptoms: Symptoms) -> list[str]:
    def scores(fault: Fault) -> Array:
        return np.concatenate([(c.error / c.scale).ravel() for c in symptoms.under(fault)])

    exact, rounding = (
        [(named(fault.name), fault) for fault in symptoms.suspects if fault.rounding_only == rounds]
        for rounds in (False, True)
    )
    in_forward = symptoms.first[0].at.stage == "forward"
    rounds = [exact, fitted(_knobs(symptoms.run.case), scores), rounding if in_forward else []]
    return diagnose(rounds, symptoms.explained_by)


def _two_causes(symptoms: Symptoms) -> list[str]:
    """If one fault alone puts all the slots right, the weights may have a cause of their own."""
    slots = [index for index, each in enumerate(symptoms.first) if each.at.tensor.startswith("slot/")]

    def mends_slots(fault: Fault) -> bool:
        again = symptoms.under(fault)
        return all(again[index].ok for index in slots)

    match list(filter(mends_slots, symptoms.suspects)) if slots else []:
        case [fault] if (rest := symptoms.given(fault)).first:
            return [f"{named(fault.name)}; and {cause}" for cause in _single_causes(rest)]
    return []


def _knobs(case: Case) -> Iterator[Knob[Fault]]:
    def scale_gradients(factor: float) -> Fault:
        return Fault(formulas={after_backward: lambda grads: {name: g * factor for name, g in grads.items()}})

    yield Knob("the gradients' scale", 1.0, 1.0, scale_gradients)
    yield from argument_knobs(part for part in parts(case) if not isinstance(part, Data | Start))


def _distance(comparisons: Sequence[ByElement]) -> float:
    return sum(comparison.score for comparison in comparisons)
