"""What an unfinished adapter should add next."""

from collections import Counter
from collections.abc import Iterable, Iterator

from conformance.results.case import CaseResult


def next_steps(results: Iterable[CaseResult]) -> Iterator[tuple[tuple[str, ...], int]]:
    """Features to add together, and the cases that this unlocks after the steps before. Best value first."""
    waiting = Counter(
        frozenset(lacks) for lacks in {r.case: r.missing_features for r in results}.values() if lacks
    )

    def unlocked(added: frozenset[str]) -> int:
        return sum(count for lacks, count in waiting.items() if lacks <= added)

    while waiting:
        best = max(sorted(waiting, key=sorted), key=lambda added: unlocked(added) / len(added))
        yield tuple(sorted(best)), unlocked(best)
        waiting = Counter(lacks - best for lacks in waiting.elements() if lacks - best)
