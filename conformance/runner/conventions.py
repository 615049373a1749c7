"""Which of its declared faults a record may have, since that changes with the framework's version.

A convention is a fault that the framework has by design. A known bug that names a fault counts too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice

from conformance.diagnosis.what_if import WhatIf
from conformance.faults import fault_named
from conformance.faults.fault import Fault
from conformance.judge import Judgement
from conformance.spec.declarations import Declarations

_MOST_ASSUMPTIONS = 32


@dataclass(frozen=True)
class DeclaredFaults:
    possible: list[Fault]  # in this run
    expected: list[Fault]  # to show in it

    def likeliest_first(self) -> Iterator[list[Fault]]:
        """The expected faults first, then with one more or less, then two, and so on."""
        possible, expected = self.possible, self.expected
        doubts = chain.from_iterable(combinations(possible, count) for count in range(len(possible) + 1))
        for doubted in islice(doubts, _MOST_ASSUMPTIONS):
            faults = [fault for fault in possible if (fault in expected) != (fault in doubted)]
            dropped = [fault for fault in doubted if fault in expected]
            # Doubting a declaration does not bring back one that it displaced.
            if not any(
                later.displaces(earlier) and earlier in faults and later in dropped
                for earlier, later in combinations(possible, 2)
            ):
                yield faults
        if 2 ** len(possible) > _MOST_ASSUMPTIONS:
            yield []

    def shown(self, run: WhatIf, assumed: Sequence[Fault], judgement: Judgement) -> set[str]:
        """The assumed faults without which something that holds would not."""
        holding = [c for c in judgement.comparisons if c.ok and c.at.stage != "reference"]

        def breaks_without(dropped: Sequence[Fault]) -> bool:
            kept = [fault for fault in assumed if fault not in dropped]
            return not all(comparison.ok for comparison in run.compared(kept, holding))

        needed = [fault for fault in assumed if fault in self.expected]
        if not (needed and breaks_without(needed)):
            needed = []
        elif len(needed) > 1:
            needed = [fault for fault in needed if breaks_without([fault])] or needed
        return {fault.name for fault in assumed if fault in needed or fault not in self.expected}


def declared_faults(run: WhatIf, declared: Declarations) -> DeclaredFaults:
    possible = run.touching(map(fault_named, declared.faults))
    sporadic = {bug.fault for bug in declared.bug if bug.intermittent}
    # A fault of rounding widens the bound, so it is assumed only where the plain bound does not hold.
    return DeclaredFaults(possible, [x for x in possible if not (x.rounding_only or x.name in sporadic)])
