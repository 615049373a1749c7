"""Looks into each failure: puts it with its like, or shrinks it, names its cause and writes its files."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from conformance.curation.fuzz.case_file import write_cases
from conformance.curation.fuzz.conditioning import why_unfit
from conformance.curation.fuzz.draws import Draw
from conformance.curation.fuzz.findings import Finding, symptom
from conformance.curation.fuzz.reproducing import SCRIPT, reproduce
from conformance.curation.fuzz.shrinking import shrink
from conformance.files import write_atomically
from conformance.results.case import CaseResult
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.spec import Case
from conformance.spec.inputs import generate

SMALLEST, DRAWN, TEXT = "case.py", "drawn.py", "finding.txt"
_MOST_KEPT = 20  # draws of one finding


class _OutOfTime(Exception):
    pass


@dataclass
class Inquiry:
    engine: Engine
    folder: Path
    findings: list[Finding] = field(default_factory=list)

    def finding_for(self, drawn: Draw, result: CaseResult, deadline: float) -> Finding:
        """An earlier finding with the same cause, or else a new one, shrunk until `deadline` at most."""
        for earlier in self.findings:
            if earlier.fits(drawn, result):
                if not (rest := self._wrong_without(earlier, drawn, result)):
                    return earlier
                drawn, result = rest
        finding = self._opened(drawn, result)
        with suppress(_OutOfTime):
            self._shrink(finding, deadline)
        if twin := next((x for x in self.findings if x is not finding and x.is_like(finding)), None):
            self.findings.remove(finding)
            return twin
        self._explain(finding)
        return finding

    def without_a_run(self, drawn: Draw, result: CaseResult) -> Finding:
        """For a campaign that is being stopped."""
        unfinished = (x for x in self.findings if not x.drawn)
        fitting = (x for x in self.findings if x.fits(drawn, result))
        finding = next(unfinished, None) or next(fitting, None) or self._opened(drawn, result)
        if not finding.drawn:
            missing = f"{SCRIPT} was not tried" if (finding.folder / SCRIPT).exists() else "no script"
            finding.remarks.append(f"{missing}: the campaign was stopped")
        return finding

    def add(self, finding: Finding, case: Case, result: CaseResult) -> CaseResult:
        """Counts a draw and writes the finding's files. Gives the draw's result, for a report."""
        finding.drawn[case.name] = case
        if len(drawn := list(finding.drawn.values())) <= _MOST_KEPT:
            write_cases(finding.folder / DRAWN, drawn, "Draws that share one cause, as they were drawn.")
            result = replace(result, rerun=self.engine.rerun(result, finding.folder / DRAWN))
        if len(drawn) == 1:
            write_cases(
                finding.folder / SMALLEST, [finding.smallest.case], "The smallest case that goes wrong."
            )
            result = finding.result if result.mode == finding.result.mode else result
        write_atomically(finding.folder / TEXT, [finding.text().encode()])
        if result.status != "fail":
            return result
        return replace(result, diagnosis=(f"finding {finding.folder.name}: {finding.explanation}",))

    def _opened(self, drawn: Draw, result: CaseResult) -> Finding:
        self.findings.append(Finding(self.folder / result.case.removeprefix("fuzz/"), drawn, result))
        self._take(self.findings[-1], result)
        return self.findings[-1]

    def _take(self, finding: Finding, result: CaseResult) -> None:
        finding.result = replace(result, rerun=self.engine.rerun(result, finding.folder / SMALLEST), stale=())

    def _alike(self, case: Case, mode: str, wrong: CaseResult) -> CaseResult | None:
        """The result of a case that can be judged, if it has the same symptom."""
        job = Job(case, generate(case), mode)
        if why_unfit(case, job.inputs):
            return None
        ((_, attempt),) = self.engine.attempts([job])
        result = self.engine.verdict(job, attempt, None, seeks_causes=False)
        return result if symptom(result) == symptom(wrong) else None

    def _wrong_without(
        self, earlier: Finding, drawn: Draw, result: CaseResult
    ) -> tuple[Draw, CaseResult] | None:
        """Wrong numbers look alike, so a draw is put down to a cause only if it is right without that."""
        for rest in drawn.without(earlier.smallest) if result.status == "fail" else ():
            if still := self._alike(rest.case, result.mode, result):
                return rest, still
        return None

    def _shrink(self, finding: Finding, deadline: float) -> None:
        seen: dict[Case, CaseResult] = {}

        def fails(case: Case, mode: str = "") -> bool:
            if time.monotonic() > deadline:
                raise _OutOfTime
            if result := self._alike(case, mode or finding.result.mode, finding.result):
                seen[case] = result
            return bool(result)

        first, default = finding.smallest.case, self.engine.adapter.modes[0].name
        if fails(first, default):
            finding.in_any_mode = True
            self._take(finding, seen[first])
        elif finding.result.mode == default or not fails(first):
            finding.remarks.append("it did not go wrong again when it was rerun")
            return
        for smaller in shrink(finding.smallest, fails):
            finding.smallest = smaller
            self._take(finding, seen[smaller.case])
        finding.is_shrunk = True

    def _explain(self, finding: Finding) -> None:
        job = Job(finding.smallest.case, generate(finding.smallest.case), finding.result.mode)
        attempt = None
        if finding.result.status == "fail":
            ((_, attempt),) = self.engine.attempts([job])
            if symptom(result := self.engine.diagnosed(job, attempt, None)) != symptom(finding.result):
                finding.remarks.append("no script: it does not go wrong every time")
                return
            self._take(finding, result)
        finding.remarks.append(reproduce(self.engine, job, attempt, finding.result, finding.folder))
