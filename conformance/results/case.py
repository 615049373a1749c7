"""The result of one case of the suite, and its text."""

from collections.abc import Iterator

from msgspec import Struct, field

from conformance.results.finding import Finding, Status
from conformance.results.result import Result
from conformance.results.sketch import FirstStep
from conformance.results.text import listed

Task = tuple[str, str, int]  # a case, a mode and a seed

RIGHT, WRONG = ("pass", "convention"), ("fail", "error")
MOST_FAILURES = 50  # that a result lists
_SHOWN = 4


class CaseResult(Result, Struct, frozen=True, kw_only=True):
    """One case on one backend, device and mode."""

    case: str
    backend: str
    device: str
    mode: str
    status: Status
    stage: str | None = None  # the first that failed
    diagnosis: tuple[str, ...] = ()  # the causes that fit; empty for a failure with no known cause
    message: str = ""  # why it is unsupported, inconclusive or an error
    seed: int = 0
    stages: dict[str, Finding] = {}  # the worst finding of each
    failures: tuple[Finding, ...] = ()
    conventions: tuple[str, ...] = ()
    known_bugs: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()  # declarations that this run contradicts
    witnesses: tuple[str, ...] = ()  # of the stored reference
    left_out: tuple[str, ...] = ()  # of the reference stage
    evidence: str = ""  # that the mode was engaged
    rerun: str = ""
    contract: tuple[str, ...] = ()  # what is wrong with the adapter, as distinct from the framework
    # What an unsupported case would need, if the adapter says
    missing_features: tuple[str, ...] = field(name="lacks", default=())
    first_step: FirstStep | None = None  # for comparing runs with each other; none on fresh seeds
    kept_from: str = ""  # in a report: when its run started, if that was not the latest in its folder

    @property
    def task(self) -> Task:
        return self.case, self.mode, self.seed

    @property
    def family(self) -> str:
        return self.case.partition("/")[0]

    def _lines(self) -> Iterator[str]:
        heading = f"{self.status.upper()}  {self.case}  {self.backend} {self.device} {self.mode}"
        heading += f"  seed {self.seed}" if self.seed else ""
        yield heading + (f"  {_place(self.failures[0])}" if self.failures else "")
        yield from self.message.splitlines()
        yield from _failure_lines(self) if self.failures else ()
        yield from (f"adapter: {problem}" for problem in self.contract)
        yield from (f"convention: {name}" for name in self.conventions)
        yield from (f"known bug: {name}" for name in self.known_bugs)
        yield from (f"stale declaration: {name}" for name in self.stale)
        if self.kept_from:
            yield f"kept from the run of {self.kept_from}"
        yield f"rerun: {self.rerun}"


def worded(name: str, summary: str, remedy: str = "") -> str:
    """A convention or a known bug, as a result names it."""
    return f"{name}: {summary}" + (remedy and f"; remedy: {remedy}")


def parts_of(declaration: str) -> tuple[str, str, str]:
    """What `worded` was given."""
    name, _, rest = declaration.partition(": ")
    summary, _, remedy = rest.partition("; remedy: ")
    return name, summary or name, remedy


def causes(result: CaseResult) -> tuple[str, ...]:
    """Why a result is a `fail` or an `error`, in words that results with the same cause share."""
    if result.status == "error":
        return (result.message.strip().partition("\n")[0] or "an error without a message",)
    return result.diagnosis or (f"stage {result.stage}: {_unexplained(result)}",)


def _place(finding: Finding) -> str:
    step = f"step {finding.step}" if finding.step else "before the first step"
    return f"{step}, stage {finding.stage}" + ("" if finding.rank is None else f", rank {finding.rank}")


def _failure_lines(result: CaseResult) -> list[str]:
    together = [finding for finding in result.failures if _place(finding) == _place(result.failures[0])]
    together.sort(key=lambda finding: -(finding.score or 0))
    lines = [f"{finding.tensor}: {finding.message}" for finding in together[:_SHOWN]]
    if len(together) > _SHOWN:
        lines.append(f"and {len(together) - _SHOWN} more tensors")
    right = [stage for stage, worst in result.stages.items() if worst.ok and stage != "setup"]
    if right:
        lines.append(f"{listed(right)} {'are' if len(right) > 1 else 'is'} right")
    if result.status == "fail":
        lines += [f"fits: {cause}" for cause in result.diagnosis] or [_unexplained(result)]
    return lines


def _unexplained(result: CaseResult) -> str:
    if result.stage == "reference":
        return "it agrees with the oracle but not with the reference; run `conformance references check`"
    return "no known cause"
