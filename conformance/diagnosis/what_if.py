"""Cheap questions about a record, answered by the exact oracle without its ensemble."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from conformance.faults.fault import Fault, planted
from conformance.judge import Judgement, judge
from conformance.judge.elements import Comparison
from conformance.oracle.expect.record import comparisons
from conformance.oracle.formula import Formula, replacing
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
            list(comparisons(self.case, self.inputs, self.record, bounded=False))
        return used

    def judged(self, faults: Sequence[Fault], **options: Any) -> Judgement:
        with planted(faults, self.case) as case:
            return judge(case, self.inputs, self.record, **options)

    def compared(self, faults: Sequence[Fault], known: Sequence[Comparison]) -> list[Comparison]:
        """The same comparisons, with their σ, but with the values that these faults lead one to expect."""
        wanted = {comparison.key for comparison in known}
        expected: dict[tuple[str, str, int, int | None], Array] = {}
        with planted(faults, self.case) as case:
            for step in comparisons(case, self.inputs, self.record, bounded=False):
                expected |= {comparison.key: comparison.expected for comparison in step}
                if wanted <= expected.keys():
                    break
        reached = max((number for stage, _, number, _ in expected if stage != "setup"), default=0)

        def again(old: Comparison) -> Comparison:
            if old.key in expected:
                return replace(old, expected=expected[old.key])
            # What they do away with, such as a slot, cannot be wrong; a step that they cannot start is.
            return replace(old, observed=old.expected if old.step <= reached else None)

        return list(map(again, known))
