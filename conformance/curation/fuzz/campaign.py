"""One campaign: draw, drop what cannot be judged, run, and look into what goes wrong."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from conformance.curation.fuzz.choices import Steering, by_path
from conformance.curation.fuzz.conditioning import why_unfit
from conformance.curation.fuzz.findings import DRAWN, SMALLEST, Finding, symptom, write_cases
from conformance.curation.fuzz.reproducing import reproduce
from conformance.curation.fuzz.shrinking import Draw, shrink
from conformance.errors import InputError
from conformance.files import write_atomically
from conformance.results.case import CaseResult
from conformance.runner.components import uses
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.spec import Case
from conformance.spec.inputs import generate
from conformance.spec.needs import unmet

_ROUND = 8  # draws. Steering learns between rounds only, so timing does not change what a seed draws
_TURN_SECONDS = 30.0  # that a mode keeps the worker, since another may need a new one
_SHRINKING_SHARE = 1 / 5  # of the campaign, for one finding
_LEAST_SHRINKING_SECONDS = 60.0
_MOST_KEPT = 20  # draws of one finding


class OutOfTime(Exception):
    pass


@dataclass
class Campaign:
    engine: Engine
    modes: Sequence[str]
    seed: int
    seconds: float
    folder: Path  # for the findings
    keep: Callable[[CaseResult], None]
    doing: str = "starting"
    findings: list[Finding] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    statuses: Counter[str] = field(default_factory=Counter)
    steps: int = 0  # that were judged

    @property
    def draws(self) -> int:
        return self.dropped.total() + self.statuses.total()

    def run(self) -> None:
        """The modes share the time equally. Each has its own line of draws, which the seed decides."""
        self._end = time.monotonic() + self.seconds
        steering = {mode: Steering(f"{self.seed}/{mode}") for mode in self.modes}
        draws = {mode: self._drawing(mode, steering[mode]) for mode in self.modes}
        spent = dict.fromkeys(self.modes, 0.0)
        turn = min(_TURN_SECONDS, self.seconds / len(self.modes) / 4)
        while (start := time.monotonic()) < self._end or not all(spent.values()):
            mode = min(spent, key=spent.__getitem__)
            self._round(mode, list(islice(draws[mode], _ROUND)), steering[mode])
            while time.monotonic() < min(start + turn, self._end):
                self._round(mode, list(islice(draws[mode], _ROUND)), steering[mode])
            spent[mode] += time.monotonic() - start

    def _drawing(self, mode: str, steering: Steering) -> Iterator[Draw]:
        """Only what the adapter can translate, and what uses its component if it has one."""
        adapter, number, in_vain = self.engine.adapter, 0, 0
        while in_vain < 20_000:
            pick, number, in_vain = steering.picker(), number + 1, in_vain + 1
            try:
                case = Draw.of(pick, "").case
            except InputError:
                case = None
            if not case or unmet(case, adapter.supports) or not uses(case, adapter.component or "case"):
                steering.learn(pick.made, judged=False)
                continue
            # The name decides the numbers, and no two campaigns give one name to different cases.
            content = hashlib.sha256(repr((self.seed, mode, number, by_path(pick.made))).encode())
            in_vain = 0
            yield Draw(replace(case, name=f"fuzz/{content.hexdigest()[:10]}"), pick.made)
        raise InputError(f"{adapter.name} supports none of {in_vain:,} cases that were drawn in a row")

    def _round(self, mode: str, draws: list[Draw], steering: Steering) -> None:
        named, unshrunk, judged = {each.case.name: each for each in draws}, [], set()

        self.doing = f"drawing in {mode}"

        def jobs() -> Iterator[Job]:
            for place, each in enumerate(draws):
                if place and time.monotonic() > self._end:
                    return
                job = Job(each.case, generate(each.case), mode)
                if reason := why_unfit(job.case, job.inputs):
                    self.dropped[reason] += 1
                else:
                    yield job

        try:
            for job, attempt in self.engine.attempts(jobs()):
                result = self.engine.verdict(job, attempt, None, seeks_causes=False)
                if result.stages:
                    judged.add(result.case)
                    self.steps += job.case.steps
                if symptom(result):
                    unshrunk.append((named[result.case], result))
                else:
                    self._record(result)
            while unshrunk:
                self._file(*unshrunk.pop(0), looks_into_it=True)
        finally:  # a campaign that is stopped keeps what it has not yet looked into
            for each in unshrunk:
                self._file(*each, looks_into_it=False)
        for name, each in named.items():
            steering.learn(each.choices, judged=name in judged)

    def _file(self, drawn: Draw, result: CaseResult, *, looks_into_it: bool) -> None:
        finding = self._finding_for(drawn.case, result)
        if finding is None:
            finding = Finding(self.folder / result.case.removeprefix("fuzz/"), drawn, result)
            self._write(finding)
            try:
                if looks_into_it:
                    self._shrink(finding)
                    self._explain(finding)
            except BaseException:
                self._count(finding, drawn.case, result)
                raise
        self._count(finding, drawn.case, result)

    def _finding_for(self, case: Case, result: CaseResult) -> Finding | None:
        return next((each for each in self.findings if each.accounts_for(case, result)), None)

    def _count(self, finding: Finding, case: Case, result: CaseResult) -> None:
        self.findings += [finding] * (not finding.draws)
        finding.draws += 1
        rerun = finding.result.rerun
        if len(finding.drawn) < _MOST_KEPT:
            finding.drawn.append(case)
            write_cases(finding.folder / DRAWN, finding.drawn, "Draws that seem to share one cause.")
            rerun = self.engine.rerun(result, finding.folder / DRAWN)
        self._record(replace(result, diagnosis=(finding.cause,) * (result.status == "fail")), rerun)

    def _record(self, result: CaseResult, rerun: str = "") -> None:
        again = self.engine.command("fuzz", "--mode", result.mode, "--seed", str(self.seed), "--out", "rerun")
        # A draw is not shaped to show a declared bug, so none is stale for not showing.
        self.keep(replace(result, rerun=rerun or again, stale=(), first_step=None))
        self.statuses[result.status] += 1

    def _result(self, case: Case, mode: str) -> CaseResult | None:
        job = Job(case, generate(case), mode)
        if why_unfit(case, job.inputs):
            return None
        ((_, attempt),) = self.engine.attempts([job])
        return self.engine.verdict(job, attempt, None, seeks_causes=False)

    def _shrink(self, finding: Finding) -> None:
        end = time.monotonic() + max(self.seconds * _SHRINKING_SHARE, _LEAST_SHRINKING_SECONDS)
        wanted, default, latest = symptom(finding.result), self.engine.adapter.modes[0].name, finding.result

        def fails(case: Case, mode: str = "") -> bool:
            nonlocal latest
            if time.monotonic() > end:
                raise OutOfTime
            result = self._result(case, mode or finding.result.mode)
            if result and symptom(result) == wanted:
                latest = result
            return latest is result

        self.doing = f"shrinking {finding.result.case}"
        try:
            if fails(finding.smallest.case, default):
                finding.result, finding.in_any_mode = latest, True
            elif not fails(finding.smallest.case):
                finding.remarks.append("it did not go wrong again when it was rerun")
                return
            for smaller in shrink(finding.smallest, fails):
                finding.smallest, finding.result = smaller, latest
                self._write(finding)
        except OutOfTime:
            finding.remarks.append("there was no time to shrink it further")

    def _explain(self, finding: Finding) -> None:
        job = Job(finding.smallest.case, generate(finding.smallest.case), finding.result.mode)
        ((_, attempt),) = self.engine.attempts([job])
        if symptom(result := self.engine.diagnosed(job, attempt, None)):
            finding.result = result
            finding.remarks.append(reproduce(self.engine, job, attempt, result, finding.folder))
        self._write(finding)

    def _write(self, finding: Finding) -> None:
        file = finding.folder / SMALLEST
        finding.result = replace(finding.result, rerun=self.engine.rerun(finding.result, file), stale=())
        write_cases(file, [finding.smallest.case], "The smallest case that was found to go wrong.")
        write_atomically(finding.folder / "finding.txt", [finding.text().encode()])
