"""What every check reports in: findings, and the status that they add up to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

LIMIT = 8.0  # the highest score that passes
WORST = 1e99  # the highest score or distance that is stored, as JSON has no infinity
STAGES = ("setup", "forward", "gradient", "buffers", "update", "reference")

Status = Literal["pass", "convention", "known", "unsupported", "inconclusive", "fail", "error"]
Agreement = Literal["agrees", "doubtful", "differs"]  # doubtful: rounding or the records could explain it
TensorState = Literal[
    Agreement,
    "changed", "unchanged", "all zero", "new",  # after a step
    "ok", "stale", "partly stale", "wrong", "unexpected", "ignored",  # after a sync
    "restored", "lost", "overwritten", "same", "diverged",  # after a resume
    "no evidence", "missing", "reshaped", "non-finite",
]  # fmt: skip


class Place(NamedTuple):
    """Which value a finding is about."""

    stage: str
    tensor: str
    step: int = 0  # counted from 1; 0 is before the first
    rank: int | None = None


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one check saw in one tensor."""

    stage: str
    tensor: str
    ok: bool
    message: str = ""
    score: float | None = None  # the largest error in units of its spread, where each element has one
    step: int | None = None  # counted from 1
    rank: int | None = None
    state: TensorState | None = None  # in the checks of a user's own model
    group: str = ""  # changed: the tensor's role; synced: its shard; resume: its part of the run
    cause: str = ""
    gap: float | None = None  # relative L2 distance, where the spread is of the whole tensor
    share: float | None = None  # of the elements that differ; of the blocks, for a digest
    largest: float | None = None  # absolute change
    mean: float | None = None  # absolute change, over all elements

    @property
    def non_finite(self) -> str:
        """What was found in place of a number, if anything. Only the message tells."""
        if self.score != WORST:
            return ""
        if re.search(r"\bnan\b", self.message, re.IGNORECASE):
            return "NaN"
        return "not finite" if re.search(r"\binf\b|not finite", self.message) else ""


def stated(stage: str, tensor: str, state: Agreement, message: str = "", step: int | None = None) -> Finding:
    return Finding(stage=stage, tensor=tensor, ok=state == "agrees", state=state, message=message, step=step)


def grouped(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.group].append(finding)
    return groups


def status_of(findings: Sequence[Finding], *, evidence: bool = True) -> Status:
    """`evidence` says whether the check could have failed."""
    if any(not finding.ok and finding.state != "doubtful" for finding in findings):
        return "fail"
    return "pass" if evidence and all(finding.ok for finding in findings) else "inconclusive"


def exit_status(statuses: Iterable[Status], *, strict: bool = False) -> int:
    """1 if anything is wrong, 3 if anything is inconclusive or nothing was shown to be right, else 0."""
    seen = set(statuses)
    if seen & {"fail", "error"} or (strict and seen & {"convention", "known"}):
        return 1
    return 0 if seen & {"pass", "convention", "known"} and "inconclusive" not in seen else 3
