"""One result in words."""

from collections.abc import Sequence

from conformance.errors import printable
from conformance.report.result import Result
from conformance.spec.finding import Finding

_SHOWN = 4


def explain(result: Result) -> str:
    heading = f"{result.status.upper()}  {result.case}  {result.backend} {result.device} {result.mode}"
    if result.seed:
        heading += f"  seed {result.seed}"
    lines = result.message.splitlines()
    if result.failures:
        heading += f"  {_place(result.failures[0])}"
        lines += _failure_lines(result)
    lines += [f"adapter: {problem}" for problem in result.contract]
    lines += [f"convention: {name}" for name in result.conventions]
    lines += [f"known bug: {name}" for name in result.known_bugs]
    lines += [f"stale declaration: {name}" for name in result.stale]
    lines += [f"kept from the run of {result.kept_from}"] * bool(result.kept_from)
    return "\n  ".join(map(printable, [heading, *lines, f"rerun: {result.rerun}"]))


def causes(result: Result) -> tuple[str, ...]:
    """Why a result is a `fail` or an `error`, in words that results with the same cause share."""
    if result.status == "error":
        return (result.message.strip().partition("\n")[0] or "an error without a message",)
    return result.diagnosis or (f"stage {result.stage}: {_unexplained(result)}",)


def _place(finding: Finding) -> str:
    step = f"step {finding.step}" if finding.step else "before the first step"
    return f"{step}, stage {finding.stage}" + ("" if finding.rank is None else f", rank {finding.rank}")


def _failure_lines(result: Result) -> list[str]:
    together = [finding for finding in result.failures if _place(finding) == _place(result.failures[0])]
    together.sort(key=lambda finding: -(finding.score or 0))
    lines = [f"{finding.tensor}: {finding.message}" for finding in together[:_SHOWN]]
    if len(together) > _SHOWN:
        lines.append(f"and {len(together) - _SHOWN} more tensors")
    right = [stage for stage, worst in result.stages.items() if worst.ok and stage != "setup"]
    if right:
        lines.append(f"{_listed(right)} {'are' if len(right) > 1 else 'is'} right")
    if result.status == "fail":
        lines += [f"fits: {cause}" for cause in result.diagnosis] or [_unexplained(result)]
    return lines


def _unexplained(result: Result) -> str:
    if result.stage == "reference":
        return "it agrees with the oracle but not with the reference; run `conformance references check`"
    return "no known cause"


def _listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
