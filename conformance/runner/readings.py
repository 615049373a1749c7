"""Finds which of the declared faults a record has, since that changes with the framework's version."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice

from conformance.diagnosis.what_if import WhatIf
from conformance.faults import fault_named
from conformance.faults.fault import Fault
from conformance.judge import Judgement
from conformance.results.finding import Finding
from conformance.runner.excuses import Excuses, excuses
from conformance.spec.declarations import Declarations

_MOST_READINGS = 32


@dataclass(frozen=True)
class Reading:
    """A record, judged on the assumption that the framework has these faults."""

    faults: list[Fault]
    judgement: Judgement
    excuses: Excuses
    unexcused: list[Finding]


def best_reading(
    evidence: WhatIf, declared: Declarations, judged: Callable[[Sequence[Fault]], Judgement]
) -> tuple[Reading, list[Fault]]:
    """The first that leaves nothing open, or else the least; and the faults that were expected to show."""
    named = list(map(fault_named, declared.faults))
    possible = evidence.touching(named) if named else []
    sporadic = {bug.fault for bug in declared.bug if bug.intermittent}
    # A fault of rounding widens the bound, so it is assumed only where the plain bound does not hold.
    expected = [fault for fault in possible if not (fault.rounding_only or fault.name in sporadic)]
    readings = []
    for faults in _assumptions(possible, expected):
        judgement = judged(faults)
        found = excuses(evidence, judgement, declared.bug)
        unexcused = [finding for finding in judgement.failures if finding not in found.excused]
        readings.append(Reading(faults, judgement, found, unexcused))
        if not (unexcused or found.doubtful):
            return readings[-1], expected
    return min(readings, key=_what_is_open), expected


def _what_is_open(reading: Reading) -> tuple[bool, int]:
    """A reading under which the state is malformed stops early, so its few failures mean nothing."""
    return any(finding.stage == "setup" for finding in reading.unexcused), len(reading.unexcused)


def _assumptions(possible: Sequence[Fault], expected: Sequence[Fault]) -> Iterator[list[Fault]]:
    """The expected faults first, then with one more or less, then two, and so on."""
    doubts = chain.from_iterable(combinations(possible, count) for count in range(len(possible) + 1))
    for doubted in islice(doubts, _MOST_READINGS):
        faults = [fault for fault in possible if (fault in expected) != (fault in doubted)]
        dropped = [fault for fault in doubted if fault in expected]
        # Doubting a declaration does not bring back one that it displaced.
        if not any(
            later.displaces(earlier) and earlier in faults and later in dropped
            for earlier, later in combinations(possible, 2)
        ):
            yield faults
    if 2 ** len(possible) > _MOST_READINGS:
        yield []


def needed(evidence: WhatIf, reading: Reading, expected: Sequence[Fault]) -> list[Fault]:
    """The reading's faults without which something that holds would not."""
    holding = [c for c in reading.judgement.comparisons if c.ok and c.stage != "reference"]

    def breaks_without(dropped: Sequence[Fault]) -> bool:
        kept = [fault for fault in reading.faults if fault not in dropped]
        return not all(comparison.ok for comparison in evidence.compared(kept, holding))

    assumed = [fault for fault in reading.faults if fault in expected]
    if not (assumed and breaks_without(assumed)):
        assumed = []
    elif len(assumed) > 1:
        assumed = [fault for fault in assumed if breaks_without([fault])] or assumed
    return [fault for fault in reading.faults if fault in assumed or fault not in expected]
