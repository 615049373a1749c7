"""What an unfinished adapter should add next."""

from collections import Counter
from collections.abc import Iterable, Iterator

from conformance.results.case import CaseResult


def next_steps(results: Iterable[CaseResult]) -> Iterator[tuple[tuple[str, ...], int]]:
    """Features to add together, and how many cases that lets run after the steps before. Best value first."""
    waiting = Counter(
        frozenset(missing) for missing in {r.case: r.missing_features for r in results}.values() if missing
    )

    def cases_gained(added: frozenset[str]) -> int:
        return sum(count for missing, count in waiting.items() if missing <= added)

    while waiting:
        best = max(sorted(waiting, key=sorted), key=lambda added: cases_gained(added) / len(added))
        yield tuple(sorted(best)), cases_gained(best)
        waiting = Counter(missing - best for missing in waiting.elements() if missing - best)
