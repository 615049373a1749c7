"""One campaign: draw, drop what cannot be judged, run, and look into what goes wrong."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from conformance.curation.fuzz.choices import Steering, by_path
from conformance.curation.fuzz.conditioning import why_unfit
from conformance.curation.fuzz.draws import Draw, supported
from conformance.curation.fuzz.findings import symptom
from conformance.curation.fuzz.inquiry import Inquiry
from conformance.errors import InputError
from conformance.results.case import CaseResult
from conformance.runner.components import uses
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.spec.inputs import generate
from conformance.spec.needs import unmet

_ROUND = 8  # draws. Steering learns between rounds only, so timing does not change what a seed draws
_TURN_SECONDS = 30.0  # that a mode keeps the worker, since another may need a new one
_SHRINKING_SHARE, _LEAST_SHRINKING_SECONDS = 1 / 5, 60.0  # of the campaign, for one finding
_MOST_IN_VAIN = 2_000


@dataclass
class Campaign:
    engine: Engine
    modes: Sequence[str]
    seed: int
    seconds: float
    inquiry: Inquiry
    keep: Callable[[CaseResult], None]
    doing: str = "starting"
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    results: int = 0
    steps: int = 0  # that were judged

    @property
    def draws(self) -> int:
        return self.dropped.total() + self.results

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
        while in_vain < _MOST_IN_VAIN:
            pick, number, in_vain = steering.picker(), number + 1, in_vain + 1
            try:
                drawn, culprits = supported(Draw.of(pick, ""), adapter.supports)
            except InputError:
                steering.learn(pick.made, judged=False)
                continue
            for question, answer in culprits.items():
                steering.learn({question: answer}, judged=False)
            if unmet(drawn.case, adapter.supports) or not uses(drawn.case, adapter.component or "case"):
                steering.learn(drawn.choices, judged=False)
                continue
            # The name decides the numbers, and no two campaigns give one name to different cases.
            content = hashlib.sha256(repr((self.seed, mode, number, by_path(drawn.choices))).encode())
            in_vain = 0
            yield Draw(replace(drawn.case, name=f"fuzz/{content.hexdigest()[:10]}"), drawn.choices)
        raise InputError(f"{adapter.name} supports none of {in_vain:,} cases that were drawn in a row")

    def _round(self, mode: str, draws: list[Draw], steering: Steering) -> None:
        named = {each.case.name: each for each in draws}
        wrong: list[tuple[Draw, CaseResult]] = []
        judged: set[str] = set()
        again = self.engine.command("fuzz", "--mode", mode, "--seed", str(self.seed))
        self.doing = f"drawing in {mode}"
        try:
            for job, attempt in self.engine.attempts(self._jobs(mode, draws, lambda: bool(judged or wrong))):
                result = replace(self.engine.verdict(job, attempt, None, seeks_causes=False), rerun=again)
                if result.stages:
                    judged.add(result.case)
                    self.steps += job.case.steps
                if symptom(result):
                    wrong.append((named[result.case], result))
                else:
                    self._record(result)
            while wrong:
                drawn, result = wrong[0]
                self.doing = f"looking into {result.case}"
                allowed = max(self.seconds * _SHRINKING_SHARE, _LEAST_SHRINKING_SECONDS)
                finding = self.inquiry.finding_for(drawn, result, min(time.monotonic(), self._end) + allowed)
                result = self.inquiry.add(finding, drawn.case, result)
                del wrong[0]
                self._record(result)
        finally:  # a campaign that is stopped keeps what it has not yet looked into
            for drawn, result in wrong:
                self._record(self.inquiry.add(self.inquiry.without_a_run(drawn, result), drawn.case, result))
        for name, each in named.items():
            steering.learn(each.choices, judged=name in judged)

    def _jobs(self, mode: str, draws: list[Draw], has_answer: Callable[[], bool]) -> Iterator[Job]:
        """However short a campaign is, it does not end on draws that were dropped or refused."""
        for each in draws:
            if time.monotonic() > self._end and has_answer():
                return
            job = Job(each.case, generate(each.case), mode)
            if reason := why_unfit(job.case, job.inputs):
                self.dropped[reason] += 1
            else:
                yield job

    def _record(self, result: CaseResult) -> None:
        # A draw is not shaped to show a declared bug, so none is stale for not showing.
        self.keep(replace(result, stale=(), first_step=None))
        self.results += 1
