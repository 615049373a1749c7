"""What every check reports in: findings, and the status that they add up to."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

Status = Literal["pass", "convention", "known", "unsupported", "inconclusive", "fail", "error"]


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one check saw in one tensor."""

    stage: str
    tensor: str
    ok: bool
    message: str = ""
    score: float | None = None  # error in units of the bound's σ; None where the check is exact
    step: int | None = None  # counted from 1
    rank: int | None = None


def exit_status(statuses: Iterable[Status], *, strict: bool = False) -> int:
    """1 if anything is wrong, 3 if anything is inconclusive or nothing was shown to be right, else 0."""
    seen = set(statuses)
    if seen & {"fail", "error"} or (strict and seen & {"convention", "known"}):
        return 1
    return 0 if seen & {"pass", "convention", "known"} and "inconclusive" not in seen else 3
