"""Reports, built from result files alone."""

from collections.abc import Sequence

import msgspec

from conformance.report.result import FORMAT, Outcome
from conformance.spec.finding import exit_status


def as_json(outcomes: Sequence[Outcome]) -> bytes:
    runs = [
        msgspec.structs.asdict(outcome.run) | {"interrupted": outcome.interrupted} for outcome in outcomes
    ]
    results = [result for outcome in outcomes for result in outcome.results]
    return (
        msgspec.json.format(msgspec.json.encode({"format": FORMAT, "runs": runs, "results": results})) + b"\n"
    )


def overall_status(outcomes: Sequence[Outcome], *, strict: bool = False) -> int:
    status = exit_status((result.status for outcome in outcomes for result in outcome.results), strict=strict)
    return 3 if status == 0 and any(outcome.interrupted for outcome in outcomes) else status
