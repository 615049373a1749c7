"""Cheap questions about a record, answered by the exact oracle without its ensemble."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from conformance.faults.fault import Fault, planted
from conformance.judge import Judgement, judge
from conformance.judge.comparison import Comparison
from conformance.judge.stages import comparisons
from conformance.oracle.formula import Formula, replacing
from conformance.spec import Case, features
from conformance.spec.inputs import Inputs
from conformance.spec.record import Record


@dataclass(frozen=True)
class Evidence:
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
        wanted, expected = {comparison.key for comparison in known}, {}
        with planted(faults, self.case) as case:
            for comparison in chain.from_iterable(comparisons(case, self.inputs, self.record, bounded=False)):
                if comparison.key in wanted:
                    expected[comparison.key] = comparison.expected
                    if len(expected) == len(wanted):
                        break
        # What they do away with, such as a slot, cannot be wrong.
        return [
            replace(old, expected=expected[old.key])
            if old.key in expected
            else replace(old, observed=old.expected)
            for old in known
        ]
