"""What the stages of `compare` and `verify_step` write into, and how it adds up to a result."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from conformance.results.check import Check, CheckResult, Strength
from conformance.results.finding import STAGES, Agreement, Finding, Place, stated, status_of

RECORD_FINITE = "NaN and infinity are no evidence: record steps whose values are finite"


def restated(found: Finding, state: Agreement, message: str = "") -> Finding:
    return replace(found, state=state, ok=state == "agrees", message=message or found.message)


@dataclass
class Draft:
    rows: list[Finding] = field(default_factory=list)
    causes: list[tuple[str, str]] = field(default_factory=list)  # by stage
    advice: list[tuple[str, str]] = field(default_factory=list)  # what to do about a doubt in a stage
    untested: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layer: str | None = None
    # These serve the scores by layer alone.
    points: list[tuple[str, Finding]] = field(default_factory=list)  # by layer: findings that are no rows
    joined: dict[str, str] = field(default_factory=dict)  # of layers that were measured as one: its name
    agreeing: dict[Place, float] = field(default_factory=dict)  # the most of a gap, where a row has no score

    def has(self, state: Agreement, *stages: str) -> bool:
        return any(each.state == state and each.stage in stages for each in self.rows)

    def fail(self, stage: str, tensors: Iterable[str], message: str, cause: str) -> None:
        self.rows += [stated(stage, tensor, "differs", message) for tensor in tensors]
        self.causes.append((stage, cause))

    def blame(self, cause: str) -> None:
        """For the findings so far."""
        self.causes += [(stage, cause) for stage in STAGES if self.has("differs", stage)][:1]

    def doubt(self, stage: str, tensor: str, message: str, advice: str) -> None:
        self.rows.append(stated(stage, tensor, "doubtful", message))
        self.advice.append((stage, advice))


def conclude(draft: Draft, check: Check, strength: Strength | None = None) -> CheckResult:
    failed = next((stage for stage in STAGES if draft.has("differs", stage)), None)
    in_doubt = {each.stage for each in draft.rows if each.state == "doubtful"}
    stage = failed or next((stage for stage in STAGES if stage in in_doubt), None)
    doubted = [text for about, text in draft.advice if not failed and about in in_doubt]
    return CheckResult(
        check=check,
        status=status_of(draft.rows),
        stage=stage,
        strength=strength,
        diagnosis=tuple(dict.fromkeys(cause for about, cause in draft.causes if about == stage)),
        layer=draft.layer,
        advice=tuple(dict.fromkeys(doubted)),
        untested=tuple(dict.fromkeys(draft.untested)),
        notes=tuple(dict.fromkeys(draft.notes)),
        rows=tuple(draft.rows),
    )
