"""Shows that the suite can fail: the fault × case matrix on NumPy, and its confirmation on a backend."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from conformance.adapter import Unsupported
from conformance.cases import is_small
from conformance.curation.fault_matrix import (
    FIXED_TOLERANCES,
    PlantedRun,
    changes_nothing,
    is_named,
    planted_runs,
)
from conformance.diagnosis.what_if import WhatIf
from conformance.faults import FAULTS
from conformance.faults.fault import Fault
from conformance.oracle.update import kept_slots
from conformance.runner.backends import load_adapter
from conformance.runner.bug_matches import best_reading, match_known_bugs
from conformance.runner.conventions import declared_faults
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.runner.workers.serve import Attempt
from conformance.spec import Case
from conformance.spec.inputs import generate


class FaultSummary(Struct, frozen=True):
    fault: str
    runs: int  # cases in which it changes anything
    caught: list[PlantedRun]  # the clearest first
    fixed_catches: dict[str, int]  # runs that each fixed tolerance rejects, though it accepts the correct run
    named: bool = False  # by the diagnosis, in the clearest case that catches it; a small one if any does


class Confirmation(Struct, frozen=True):
    fault: str
    caught: bool | None  # None where the fault cannot be tried on the backend
    detail: str


def auditable(cases: Sequence[Case]) -> list[Case]:
    def runs_on_numpy(case: Case) -> bool:
        try:
            return bool(load_adapter("numpy").build(case, "eager", "cpu"))
        except Unsupported:
            return False

    return list(filter(runs_on_numpy, cases))


def matrix(
    cases: Sequence[Case], tick: Callable[[], None], doing: Callable[[str], None]
) -> tuple[list[PlantedRun], list[FaultSummary]]:
    """The correct runs, and a row per fault. It ticks once per case, and once for the diagnoses."""
    found: list[PlantedRun] = []
    ignore_interrupts = (signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for this process, which ends the pool
    with multiprocessing.get_context("spawn").Pool(None, signal.signal, ignore_interrupts) as pool:
        slow_first = sorted(cases, key=is_small)
        of_each_case = pool.imap(planted_runs, slow_first)
        for case in slow_first:
            doing(f"planting faults in {case.name}")
            found += next(of_each_case)
            tick()
        doing("diagnosing")
        correct, rows = _summaries(found)
        by_name = {case.name: case for case in cases}
        trials = {
            row.fault: (max((by_name[run.case] for run in row.caught), key=is_small), row.fault)
            for row in rows
            if row.caught
        }
        named = dict(zip(trials, pool.starmap(is_named, trials.values(), chunksize=1), strict=True))
        tick()
    return correct, [replace(row, named=named.get(row.fault, False)) for row in rows]


def _summaries(found: list[PlantedRun]) -> tuple[list[PlantedRun], list[FaultSummary]]:
    correct = {(run.case, run.ranks): run for run in found if not run.fault}

    def summary(fault: str) -> FaultSummary:
        runs = [run for run in found if run.fault == fault]
        caught = sorted((run for run in runs if run.stage), key=lambda run: -run.score)
        fixed = {
            name: sum(
                name in run.rejected_by and name not in correct[run.case, run.ranks].rejected_by
                for run in runs
            )
            for name in FIXED_TOLERANCES
        }
        return FaultSummary(fault, len(runs), caught, fixed)

    return list(correct.values()), [summary(fault) for fault in FAULTS]


def confirm(
    engine: Engine, among: Mapping[str, Case], summaries: Sequence[FaultSummary]
) -> Iterator[Confirmation]:
    """Tries each fault on the clearest case that the backend gets right without it.

    A changed case is run on the backend. A replaced formula cannot be put into a framework, so it
    goes into the oracle, and the backend's correct run has to fail against that.
    """
    mode = engine.adapter.modes[0].name

    def attempt(case: Case, run_as: Case) -> tuple[Job, Attempt]:
        ((_, done),) = engine.attempts([Job(run_as, generate(case), mode)])
        return Job(case, generate(case), mode), done

    @cache
    def correct(name: str) -> tuple[WhatIf, Sequence[Fault]] | None:
        job, record = attempt(among[name], among[name])
        result = engine.verdict(job, record, None)
        if not isinstance(record, tuple) or result.status not in ("pass", "convention"):
            return None
        run, declared = WhatIf(job.case, job.inputs, record), engine.declared(job)
        assumptions = declared_faults(run, declared).likeliest_first()
        readings = (match_known_bugs(run, faults, run.judged(faults), declared.bug) for faults in assumptions)
        return run, best_reading(readings).faults

    def tried(fault: Fault, cases: list[str]) -> Confirmation:
        if fault.ranks > 1:
            return Confirmation(fault.name, None, "needs several ranks")
        if fault.rounding_only:
            return Confirmation(fault.name, None, "changes only the framework's own rounding")
        for name in cases:
            if not (found := correct(name)):
                continue
            run, conventions = found
            if fault in conventions:
                return Confirmation(fault.name, None, "is a convention of this backend")
            if fault.change:
                _, record = attempt(run.case, fault.changed(run.case))
                if not isinstance(record, tuple):
                    continue
                failures = WhatIf(run.case, run.inputs, record).judged(conventions).failures
            else:
                failures = run.judged([*conventions, fault]).failures
                # Where it only drops a slot, the oracle has nothing left to hold against the backend's.
                if not failures and kept_slots in fault.formulas and name != cases[-1]:
                    continue
            if not failures and conventions and changes_nothing(run.case, conventions, fault):
                return Confirmation(fault.name, None, "is part of a convention of this backend")
            return Confirmation(
                fault.name, bool(failures), f"{name}, {failures[0].stage if failures else 'passed'}"
            )
        return Confirmation(fault.name, None, "the backend runs no case that shows it")

    for summary in summaries:
        yield tried(FAULTS[summary.fault], [run.case for run in summary.caught])
