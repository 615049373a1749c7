"""From what a backend did, and what is declared about it, to a result."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from conformance.adapter import Unsupported
from conformance.diagnosis.adapter_mistakes import adapter_mistakes
from conformance.diagnosis.case import Symptoms, causes_of
from conformance.diagnosis.what_if import WhatIf
from conformance.faults import fault_named
from conformance.faults.fault import Fault, planted
from conformance.judge import Judgement, judge_all
from conformance.oracle.expect.cache import Cache
from conformance.oracle.expect.record import expect, whole_loss
from conformance.oracle.expect.step import first_step
from conformance.results.case import MOST_FAILURES, CaseResult, worded
from conformance.results.finding import STAGES, Finding, Status
from conformance.results.sketch import FirstStep, sketch
from conformance.runner.bug_matches import Reading, best_reading, match_known_bugs
from conformance.runner.conventions import declared_faults
from conformance.runner.engagement import doubts_of, evidence_of
from conformance.runner.workers.execute import Job, UnsupportedFeatures
from conformance.runner.workers.serve import Attempt, Crash
from conformance.spec import Arrays
from conformance.spec.declarations import Declarations, KnownBug, Setting
from conformance.spec.record import Record


@dataclass(frozen=True)
class Context:
    """All that decides a result, beside what the backend did."""

    job: Job
    setting: Setting
    declared: Declarations  # those that apply to this job
    reference: Arrays | None  # with none, the oracle's own first step stands in
    cache: Cache
    seeks_causes: bool = True  # which is most of what a failure costs


def verdict(attempt: Attempt, context: Context) -> CaseResult:
    if isinstance(attempt, Unsupported):
        missing = attempt.args if isinstance(attempt, UnsupportedFeatures) else ()
        return _unjudged(context, "unsupported", str(attempt), missing_features=missing)
    if isinstance(attempt, Crash):
        return _of_crash(attempt, context)
    return _of_record(attempt, context)


def _of_record(record: Record, context: Context) -> CaseResult:
    job, setting, declared = context.job, context.setting, context.declared
    inputs = replace(job.inputs, batches=job.inputs.batches[: len(record[0].steps)])
    run = WhatIf(job.case, inputs, record)
    # With any of these, the first step is rightly not the reference's.
    is_apart = len(record) > 1 or record[0].initial.storage or record[0].steps[0].result.masks

    # 1. Judge: each tensor against the oracle, and the first step against the reference.
    def judged(faults: Sequence[Fault]) -> Judgement:
        with planted(faults, job.case) as case:
            judgement = judge_all(*expect(case, inputs, record, setting.device, context.cache))
        judgement = judgement.with_gradients_as_found()
        if context.reference is None:
            return judgement
        canonical = first_step(job.case, inputs) if faults or is_apart else None
        return judgement.held_to(context.reference, canonical)

    # 2. Apply conventions: give the oracle the declared faults. Others are tried only if these do not fit.
    conventions = declared_faults(run, declared)
    judgements = ((faults, judged(faults)) for faults in conventions.likeliest_first())

    # 3. Match known bugs to what still fails.
    reading = best_reading(match_known_bugs(run, *each, declared.bug) for each in judgements)
    shown = conventions.shown(run, reading.faults, reading.judgement)
    bugs = [bug for bug in declared.bug if bug.fault in shown or bug in reading.bugs]

    # 4. Diagnose what no bug excuses.
    symptoms = Symptoms(run, reading.judgement, reading.faults, reading.excused)
    causes = causes_of(symptoms) if reading.unexcused and context.seeks_causes else []
    mistakes = adapter_mistakes(symptoms, setting.device) if reading.unexcused else []

    # 5. The result. It shows how far a known bug is from right, not how well the bug's fault fits.
    judgement = reading.judgement
    if not reading.unexcused and (of_bugs := {bug.fault for bug in bugs if bug.fault}):
        judgement = judged([fault for fault in reading.faults if fault.name not in of_bugs])
    failures, doubts = (
        reading.unexcused or judgement.failures,
        [*doubts_of(run, job.mode, reading.faults), *_vague(reading)],
    )
    applied = {each.fault: each.remedy for each in declared.convention if each.fault in shown}
    refuted = {fault.name for fault in conventions.expected if fault not in reading.faults}
    status = _first({"fail": reading.unexcused, "inconclusive": doubts, "known": bugs, "convention": applied})
    return CaseResult(
        case=job.case.name,
        backend=setting.backend,
        device=setting.device,
        mode=job.mode,
        seed=job.case.seed,
        status=status,
        stage=failures[0].stage if failures else None,
        diagnosis=tuple(causes),
        contract=tuple(mistakes),
        message=doubts[0] if status == "inconclusive" else "",
        stages=_worst_of_each_stage(judgement.findings),
        failures=tuple(failures[:MOST_FAILURES]),
        conventions=tuple(worded(name, fault_named(name).summary, cure) for name, cure in applied.items()),
        known_bugs=_names(bugs),
        stale=() if reading.unexcused or doubts else tuple(_stale(context, refuted, bugs)),
        left_out=tuple(judgement.left_out),
        evidence=evidence_of(job.case, record),
        first_step=None if job.case.seed else _first_step(run),
    )


def _of_crash(crash: Crash, context: Context) -> CaseResult:
    if crash.broke_contract:
        return _unjudged(context, "error", "the adapter broke its contract", contract=(crash.message,))
    bugs = [bug for bug in context.declared.bug if bug.error and re.search(bug.error, crash.message)]
    if described := [bug for bug in bugs if bug.describes_error]:
        result = _unjudged(context, "known", crash.message, bugs=described)
    elif bugs:
        doubt = f"the `error` of the known bug {bugs[0].name} fits any error; give it words of this one"
        result = _unjudged(context, "inconclusive", f"{doubt}\n{crash.message}", bugs=bugs)
    else:
        return _unjudged(context, "error", crash.message)
    if not crash.finished:
        return result
    steps = _of_record(crash.finished, context)  # a bug excuses the crash, not the steps before it
    decisive = steps if steps.status in ("fail", "inconclusive") else result
    known = tuple(dict.fromkeys(result.known_bugs + steps.known_bugs))
    return msgspec.structs.replace(
        steps, status=decisive.status, message=decisive.message, known_bugs=known, stale=()
    )


def _unjudged(
    context: Context,
    status: Status,
    message: str,
    *,
    bugs: Iterable[KnownBug] = (),
    contract: tuple[str, ...] = (),
    missing_features: tuple[str, ...] = (),
) -> CaseResult:
    return CaseResult(
        case=context.job.case.name,
        backend=context.setting.backend,
        device=context.setting.device,
        mode=context.job.mode,
        seed=context.job.case.seed,
        status=status,
        message=message,
        known_bugs=_names(bugs),
        contract=contract,
        missing_features=missing_features,
    )


def _first(grounds: dict[Status, object]) -> Status:
    return next((status for status, holds in grounds.items() if holds), "pass")


def _vague(reading: Reading) -> Iterator[str]:
    for bug in reading.doubtful:
        yield f"the known bug {bug.name} states no symptom; give it a `fault`, a `symptom` or `within`"


def _stale(context: Context, refuted: set[str], shown: Sequence[KnownBug]) -> Iterator[str]:
    versions = context.setting.versions
    due = (each.fault for each in context.declared.convention if each.is_due(versions))
    yield from (f"convention {fault}" for fault in dict.fromkeys(due) if fault in refuted)
    for bug in context.declared.bug:
        absent = bug.fault in refuted if bug.fault else not bug.intermittent
        if absent and bug not in shown and bug.is_due(versions):
            yield f"bug {bug.name}"


def _first_step(run: WhatIf) -> FirstStep:
    steps = [trace.steps[0] for trace in run.record]
    result, before = steps[0].result, run.inputs.state.params
    absent = {name: np.zeros(x.shape) for name, x in before.items()}  # frozen or unused
    loss = float(whole_loss(steps))
    return FirstStep(
        loss=loss if math.isfinite(loss) else None,
        gradient=None if result.hidden_grads else sketch(absent | result.grads, absent),
        update=sketch(steps[0].state.params, before),
    )


def _names(bugs: Iterable[KnownBug]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(worded(bug.name, bug.summary, bug.remedy) for bug in bugs))


def _worst_of_each_stage(findings: Sequence[Finding]) -> dict[str, Finding]:
    by_stage = {stage: [finding for finding in findings if finding.stage == stage] for stage in STAGES}
    return {
        stage: max(found, key=lambda f: (not f.ok, f.score or 0))
        for stage, found in by_stage.items()
        if found
    }
