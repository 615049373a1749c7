"""The one engine under `conformance run`, the pytest suite and the witnesses."""

import platform
import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from datetime import datetime, timezone
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from conformance.cases import catalogue
from conformance.errors import InputError, printable
from conformance.oracle.expect.cache import NO_CACHE, Cache
from conformance.report.paths import portable, shareable
from conformance.results.case import CaseResult
from conformance.results.run import Run
from conformance.runner.backends import code_digest, installed_versions, is_file, load_adapter, mode_named
from conformance.runner.case_files import CaseSet
from conformance.runner.components import without
from conformance.runner.guide import guide
from conformance.runner.known_bugs import read_declarations, read_known_bugs, refuse_unsound
from conformance.runner.plan import WHOLE, Plan, Shard, plan_digest
from conformance.runner.references import References, UnusableReference
from conformance.runner.verdict import Context, verdict
from conformance.runner.workers.execute import Job
from conformance.runner.workers.group import WorkerGroup
from conformance.runner.workers.judges import Judges, is_large, judges_for
from conformance.runner.workers.replay import Replay, Replayed
from conformance.runner.workers.serve import Attempt, Crash, is_fatal
from conformance.runner.workers.torchrun import current_launch
from conformance.runner.wrong_kernels import with_wrong_kernels
from conformance.spec import Arrays
from conformance.spec.declarations import Declarations, Setting

DEFAULT_TIMEOUT = 300.0
_MOST_OPEN = 64  # results by which the worker may be ahead of the judges
_SLOW_SECONDS = 1.0  # after which a job may be hanging, so that no finished result should wait for it


class _Open(NamedTuple):
    """A job that has run, on its way to a result."""

    job: Job
    attempt: Attempt | UnusableReference
    reference: Arrays | None = None
    witnesses: tuple[str, ...] = ()
    verdict: Future[CaseResult | None] | None = None  # if a judge has it

    def is_ready(self) -> bool:
        return not self.verdict or self.verdict.done()


class Engine:
    """One backend on one device. Its workers are kept between cases, and replaced after a crash."""

    def __init__(
        self,
        backend: str,
        device: str = "cpu",
        *,
        timeout: float = DEFAULT_TIMEOUT,
        known_bugs: Path | None = None,
        cases: CaseSet | None = None,
        cache: Cache = NO_CACHE,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z]\w*(:(0|[1-9]\d{0,3}))?", device, re.ASCII):
            raise InputError(f"{device!r} is no device; write one as the framework does: cpu, mps, cuda:1")
        self.backend, self.device, self.timeout, self.cache = backend, device, timeout, cache
        self.adapter = load_adapter(backend)
        self.versions = installed_versions(self.adapter)
        self.declarations = read_declarations(self.adapter.declarations)
        refuse_unsound(self.declarations, self.adapter.declarations)
        self.declarations = without(self.declarations, self.adapter.component)
        self.warnings: list[str] = []
        if known_bugs:
            names = {*catalogue(), *(cases.cases if cases else ())}
            own, self.warnings = read_known_bugs(known_bugs, self.adapter, names, device)
            self.declarations += own
        self._declared_in = [file.expanduser() for file in (self.adapter.declarations, known_bugs) if file]
        self._cases = cases or CaseSet({}, References())
        self.references = self._cases.references
        self._backend_argument = portable(Path(backend)) if is_file(backend) else backend
        self._known_bugs_option = ("--known-bugs", portable(known_bugs)) if known_bugs else ()
        self.launch = current_launch()
        self._workers: WorkerGroup | None = None
        self._judges: Judges | None = None
        self._hardware = ""
        self._running: Job | None = None
        self._is_next_sent = False  # the job after that
        self._waiting: list[tuple[Job, Attempt]] = []  # finished, and not yet given out

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss()
        if self._judges:
            self._judges.close()
        self.cache.prune()

    def describe(self, planned: Plan, asked_for: tuple[str, ...], out: Path, shard: Shard = WHOLE) -> Run:
        part = shard.part(planned)
        references = "" if part[0][0].seed and self._cases.file else self.references.digest()
        return replace(
            self.opened(part[0][1]),
            references=references,
            planned=len(part),
            selection=plan_digest(planned),
            shards=shard.of,
            shards_present=(shard.number,),
            cases=self._cases.file.name if self._cases.file else "",
            cases_place=self._cases.place_from(out),
            asked_for=asked_for,
        )

    def opened(self, mode: str) -> Run:
        """Starts the worker, so a missing framework or device shows here."""
        self._workers_for(mode)
        return Run(
            backend=self.adapter.name,
            device=self.device,
            note=self.adapter.note,
            versions=self.versions | {"python": platform.python_version()},
            hardware=self._hardware or f"{platform.system()} {platform.machine()}",
            started=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
            code=code_digest(self.backend, self.declarations),
            guide=guide(self.declarations, self._declared_in, self._setting(mode)),
        )

    def enlist_judges(self, jobs: int) -> None:
        """Lets `results` use the other cores, if so many jobs repay it."""
        if not (self._judges or self.launch) and (count := judges_for(jobs)):
            self._judges = Judges(count)

    def attempts(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Attempt]]:
        """While the caller judges one job, the worker already runs the next."""
        return filter(None, self._attempts(jobs))

    def _attempts(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Attempt] | None]:
        """None comes before each long wait, and before the workers turn to another mode."""
        self._running, self._waiting = None, []
        for job in jobs:
            request = job, [bug.error for bug in self.declared(job).bug if bug.error]
            is_same_mode = self._running is not None and self._running.mode == job.mode
            # In a long run the worker finds its next job waiting. If it is replaced, the job is sent again.
            self._is_next_sent = bool(
                self._judges and is_same_mode and self._workers and self._workers.send_ahead(request)
            )
            if not is_same_mode or self._is_slow():
                yield None
            self._await_running()
            finished, self._waiting = self._waiting, []
            if self.launch and any(is_fatal(attempt) for _, attempt in finished):
                yield from finished
                return  # a new worker could not rejoin the launcher's group
            if not self._is_next_sent:
                self._workers_for(job.mode).send(request)
            self._running, self._is_next_sent = job, False
            yield from finished
        yield None
        self._await_running()
        yield from self._waiting

    def results(self, jobs: Iterable[Job]) -> Iterator[CaseResult]:
        """In the order of the jobs."""
        backlog: deque[_Open] = deque()
        for finished in chain(self._attempts(jobs), [None]):
            if finished:
                backlog.append(self._opened(*finished))
            most = _MOST_OPEN if finished and backlog[-1].verdict else 0
            while backlog and (len(backlog) > most or backlog[0].is_ready()):
                yield self._closed(backlog.popleft())

    def _opened(self, job: Job, attempt: Attempt) -> _Open:
        reference, witnesses = None, tuple[str, ...]()
        if not (job.case.seed or job.case.name in self._cases.derived):  # these have no stored reference
            try:
                reference, witnesses = self.references.load(job.case, job.inputs)
            except UnusableReference as problem:
                return _Open(job, problem)
        if not self._judges or is_large(job.case):
            return _Open(job, attempt, reference, witnesses)
        return _Open(
            job, attempt, reference, witnesses, self._judges.submit(attempt, self._context(job, reference))
        )

    def _closed(self, opened: _Open) -> CaseResult:
        job, attempt, reference, witnesses, verdict = opened
        if isinstance(attempt, UnusableReference):
            return self._finished(self._our_error(job, str(attempt)))
        given = verdict and verdict.result()
        result = self._finished(given) if given else self.verdict(job, attempt, reference)
        return replace(self._with_kernels(job, result, reference), witnesses=witnesses)

    def abandon(self, reason: str) -> None:
        """Gives up the job that is running. A signal handler may call this."""
        if self._workers:
            self._workers.abandon(reason)

    def _setting(self, mode: str) -> Setting:
        return Setting(self.adapter.name, self.device, mode, self.versions)

    def declared(self, job: Job) -> Declarations:
        return self.declarations.scoped(job.case, self._setting(job.mode))

    def verdict(
        self, job: Job, attempt: Attempt, reference: Arrays | None, *, seeks_causes: bool = True
    ) -> CaseResult:
        try:
            result = verdict(attempt, self._context(job, reference, seeks_causes))
        except Exception as error:  # an adapter can hand back anything
            result = self._our_error(job, f"the record could not be judged: {type(error).__name__}: {error}")
        return self._finished(result)

    def diagnosed(self, job: Job, attempt: Attempt, reference: Arrays | None) -> CaseResult:
        return self._with_kernels(job, self.verdict(job, attempt, reference), reference)

    def _context(self, job: Job, reference: Arrays | None, seeks_causes: bool = True) -> Context:
        cache = NO_CACHE if job.case.seed else self.cache  # fresh seeds would only crowd it
        return Context(job, self._setting(job.mode), self.declared(job), reference, cache, seeks_causes)

    def _with_kernels(self, job: Job, result: CaseResult, reference: Arrays | None) -> CaseResult:
        # Under torchrun the other ranks' runners would not know to take part.
        if result.status != "fail" or "torch" not in self.versions or self.launch:
            return result
        short = job.first_steps(result.failures[0].step or 1)  # watching every kernel is slow
        return with_wrong_kernels(
            result,
            lambda mended: self._replay(Replay(job if mended else short, mended)),
            lambda record: (
                self.verdict(job, record, reference, seeks_causes=False).status in ("fail", "error")
            ),
        )

    def _replay(self, request: Replay) -> Replayed | None:
        self._await_running()
        if self._is_next_sent:
            self._dismiss()  # or that job's reply would be taken for the replay's
        replayed = self._workers_for(request.job.mode).replay(request)
        if replayed is None or self._may_corrupt(request.job):
            self._dismiss()
        return replayed

    def _our_error(self, job: Job, message: str) -> CaseResult:
        """No declaration is about this package, so none excuses it."""
        return verdict(Crash(message), Context(job, self._setting(job.mode), Declarations(), None, NO_CACHE))

    def _finished(self, result: CaseResult) -> CaseResult:
        return replace(shareable(result), rerun=self.rerun(result))

    def rerun(self, result: CaseResult, cases: Path | None = None) -> str:
        among = ("--cases", portable(cases)) if cases else self._cases.options
        seeds = ("--seeds", f"{result.seed}-{result.seed}") if result.seed else ()
        return self.command("run", *among, "--mode", result.mode, "-k", result.case, *seeds)

    def command(self, name: str, *options: str) -> str:
        """For this backend, device and file of known bugs. Its own `--out` leaves this run as it is."""
        device = ("--device", self.device) if self.device != "cpu" else ()
        words = [name, self._backend_argument, *self._known_bugs_option, *options, *device, "--out", "rerun"]
        return printable(shlex.join(["conformance", *words]))  # a path need not be Unicode

    def _workers_for(self, name: str) -> WorkerGroup:
        mode = mode_named(self.adapter, name)
        if self.launch:
            self.launch.require(self.adapter, mode)
        if self._workers is None or not self._workers.serves(mode):
            self._dismiss()
            self._workers = WorkerGroup(self.backend, self.device, mode, self.timeout, self.launch)
            self._hardware = self._workers.wait_until_ready()
        return self._workers

    def _is_slow(self) -> bool:
        return bool(self._running and self._workers and not self._workers.replies_within(_SLOW_SECONDS))

    def _await_running(self) -> None:
        if job := self._running:
            self._running = None
            self._waiting.append((job, self._collect(job)))

    def _collect(self, job: Job) -> Attempt:
        assert self._workers
        attempt = self._workers.receive()
        # Even a declared exception can leave a framework broken, but a process group is too dear to replace.
        alone = mode_named(self.adapter, job.mode).processes == 1
        raised = isinstance(attempt, Crash) and not attempt.broke_contract
        if is_fatal(attempt) or (raised and alone) or self._may_corrupt(job):
            self._dismiss()
        return attempt

    def _may_corrupt(self, job: Job) -> bool:
        """A bug that leaves garbage behind and sometimes kills the worker could kill it in a later case."""
        return not self.launch and any(bug.spoils_later_steps and bug.error for bug in self.declared(job).bug)

    def _dismiss(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers, self._is_next_sent = None, False
