"""What would have been expected of a case's record, had the oracle some faults."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from conformance.faults.fault import Fault, planted
from conformance.judge import Judgement, judge_all
from conformance.judge.elements import ByElement
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.record import expect, expect_each_step
from conformance.oracle.formula import Formula, replacing
from conformance.oracle.step import simulate
from conformance.results.finding import Place
from conformance.spec import Array, Case, features
from conformance.spec.inputs import Inputs
from conformance.spec.record import Record


@dataclass(frozen=True)
class WhatIf:
    case: Case
    inputs: Inputs
    record: Record

    def touching(self, faults: Iterable[Fault]) -> list[Fault]:
        """Those that could make a difference to this run. Each once, though a user declares it again."""
        present = features(self.case)
        possible = {fault.name: fault for fault in faults if fault.ranks <= len(self.record)}
        return [fault for fault in possible.values() if fault.touches(self.case, present, self._formulas)]

    @cached_property
    def _formulas(self) -> set[Formula[..., Any]]:
        with replacing({}) as used:
            stages = list(expect_each_step(self.case, self.inputs, self.record, bounded=False))
            # A state that only a fault makes sense of ends it early, perhaps before any update.
            if len(stages) <= self.case.steps:
                simulate(self.case, self.inputs, Arithmetic())
        return used

    def judged(self, faults: Sequence[Fault], device: str = "cpu") -> Judgement:
        with planted(faults, self.case) as case:
            return judge_all(*expect(case, self.inputs, self.record, device))

    def compared(self, faults: Sequence[Fault], known: Sequence[ByElement]) -> list[ByElement]:
        """The same comparisons with other expected values. They keep their spread, which makes this cheap."""
        wanted = {comparison.at for comparison in known}
        expected: dict[Place, Array] = {}
        with planted(faults, self.case) as case:
            for step in expect_each_step(case, self.inputs, self.record, bounded=False):
                expected |= {each.at: each.expected for each in step}
                if wanted <= expected.keys():
                    break
        reached = max((place.step for place in expected if place.stage != "setup"), default=0)

        def again(old: ByElement) -> ByElement:
            if old.at in expected:
                return replace(old, expected=expected[old.at])
            # What they do away with, such as a slot, cannot be wrong; a step that they cannot start is.
            return replace(old, observed=old.expected if old.at.step <= reached else None)

        return list(map(again, known))
