"""What the stages of `compare` write into, and how it adds up to a result."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from conformance.results.check import CheckResult, Strength
from conformance.results.finding import STAGES, Agreement, Finding, status_of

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

    def has(self, state: Agreement, *stages: str) -> bool:
        return any(each.state == state and each.stage in stages for each in self.rows)


def conclude(draft: Draft, strength: Strength) -> CheckResult:
    failed = next((stage for stage in STAGES if draft.has("differs", stage)), None)
    stage = failed or next((stage for stage in STAGES if draft.has("doubtful", stage)), None)
    doubted = [text for about, text in draft.advice if not failed and draft.has("doubtful", about)]
    return CheckResult(
        check="compare",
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
