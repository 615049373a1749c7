"""Reports, built from result files alone."""

from collections.abc import Sequence

from conformance.report.result import Outcome
from conformance.spec.finding import exit_status


def overall_status(outcomes: Sequence[Outcome], *, strict: bool = False) -> int:
    status = exit_status((result.status for outcome in outcomes for result in outcome.results), strict=strict)
    return 3 if status == 0 and any(outcome.interrupted for outcome in outcomes) else status
