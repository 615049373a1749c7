"""From what a backend did, and what is declared about it, to a result."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.adapter import Unsupported
from conformance.diagnosis.adapter_mistakes import adapter_problems
from conformance.diagnosis.case import diagnose
from conformance.diagnosis.symptoms import Symptoms
from conformance.diagnosis.what_if import WhatIf
from conformance.errors import printable
from conformance.faults import fault_named
from conformance.faults.fault import Fault
from conformance.judge import Judgement
from conformance.oracle.expect.cache import NO_CACHE, Cache
from conformance.oracle.expect.record import whole_loss
from conformance.oracle.expect.step import first_step
from conformance.results.case import MOST_FAILURES, CaseResult
from conformance.results.finding import STAGES, Finding
from conformance.results.sketch import FirstStep, sketch
from conformance.runner.readings import best_reading, needed
from conformance.runner.workers.execute import Job, UnsupportedFeatures
from conformance.runner.workers.serve import Attempt, Crash
from conformance.spec import Arrays
from conformance.spec.declarations import Declarations, KnownBug, Setting


def verdict(
    job: Job,
    attempt: Attempt,
    setting: Setting,
    declarations: Declarations,
    reference: Arrays | None,
    cache: Cache = NO_CACHE,
) -> CaseResult:
    declared = declarations.scoped(job.case, setting)
    if isinstance(attempt, Unsupported):
        lacks = attempt.args if isinstance(attempt, UnsupportedFeatures) else ()
        fields: dict[str, Any] = {"status": "unsupported", "message": str(attempt), "lacks": lacks}
    elif isinstance(attempt, Crash) and attempt.breach:
        fields = {
            "status": "error",
            "message": "the adapter broke its contract",
            "contract": (attempt.message,),
        }
    elif isinstance(attempt, Crash):
        fields = _crashed(attempt, declared)
        if attempt.finished and fields["status"] != "error":
            inputs = replace(job.inputs, batches=job.inputs.batches[: len(attempt.finished[0].steps)])
            evidence = WhatIf(job.case, inputs, attempt.finished)
            fields = _after(_judged(evidence, setting, declared, reference, cache), fields)
    else:
        fields = _judged(WhatIf(job.case, job.inputs, attempt), setting, declared, reference, cache)
    return CaseResult(
        case=job.case.name,
        backend=setting.backend,
        device=setting.device,
        mode=job.mode,
        seed=job.case.seed,
        **fields,
    )


def rerun_command(backend_and_files: Sequence[str], result: CaseResult) -> str:
    options = [*backend_and_files, "--mode", result.mode, "-k", result.case]
    if result.device != "cpu":
        options += ["--device", result.device]
    if result.seed:
        options += ["--seeds", f"{result.seed}-{result.seed}"]
    options += ["--out", "rerun"]  # so that the run that it came from stays as it was
    return printable(shlex.join(["conformance", "run", *options]))  # a path need not be Unicode


def _crashed(crash: Crash, declared: Declarations) -> dict[str, Any]:
    bugs = [bug for bug in declared.bug if bug.error and re.search(bug.error, crash.message)]
    if described := [bug for bug in bugs if bug.describes_error]:
        return {"status": "known", "message": crash.message, "known_bugs": _names(described)}
    if bugs:
        doubt = f"the `error` of the known bug {bugs[0].name} fits any error; give it words of this one"
        return {"status": "inconclusive", "message": f"{doubt}\n{crash.message}", "known_bugs": _names(bugs)}
    return {"status": "error", "message": crash.message}


def _after(steps: dict[str, Any], crash: dict[str, Any]) -> dict[str, Any]:
    """A bug excuses the crash, not the steps before it."""
    bugs = tuple(dict.fromkeys((*crash["known_bugs"], *steps["known_bugs"])))
    unsound = steps["status"] in ("fail", "inconclusive")
    return (steps if unsound else steps | crash) | {"known_bugs": bugs, "stale": ()}


def _judged(
    evidence: WhatIf, setting: Setting, declared: Declarations, reference: Arrays | None, cache: Cache
) -> dict[str, Any]:
    def judged(faults: Sequence[Fault]) -> Judgement:
        altered = faults or len(evidence.record) > 1
        canonical = first_step(evidence.case, evidence.inputs) if altered else None
        kept = cache.under(tuple(fault.name for fault in faults))
        return evidence.judged(
            faults, device=setting.device, reference=reference, canonical=canonical, cache=kept
        )

    reading, expected = best_reading(evidence, declared, judged)
    judgement, unexcused = reading.judgement, reading.unexcused
    shown = {fault.name for fault in needed(evidence, reading, expected)}
    bugs = [bug for bug in declared.bug if bug.fault in shown or bug in reading.excuses.bugs]
    conventions = {each.fault: each for each in declared.convention if each.fault in shown}

    results = [step.result for trace in evidence.record for step in trace.steps]
    doubts = [result.evidence or "the mode was not engaged" for result in results if not result.engaged]
    doubts += [
        f"the known bug {bug.name} states no symptom; give it a `fault`, a `symptom` or `within`"
        for bug in reading.excuses.doubtful
    ]
    statuses = {"fail": unexcused, "inconclusive": doubts, "known": bugs, "convention": conventions}
    status = next((status for status, holds in statuses.items() if holds), "pass")
    symptoms = Symptoms(evidence, judgement, reading.faults, reading.excuses.excused.__contains__)
    if not unexcused and (planted := {bug.fault for bug in bugs if bug.fault}):
        # The reader is shown how far the bug is from right, not how well its fault fits.
        judgement = judged([fault for fault in reading.faults if fault.name not in planted])
    failures = unexcused or judgement.failures
    refuted = {fault.name for fault in expected if fault not in reading.faults}
    return {
        "status": status,
        "stage": failures[0].stage if failures else None,
        "diagnosis": tuple(diagnose(symptoms)) if unexcused else (),
        "contract": tuple(adapter_problems(symptoms, setting.device)) if unexcused else (),
        "message": doubts[0] if status == "inconclusive" else "",
        "stages": _worst_of_each_stage(judgement.findings),
        "failures": tuple(failures[:MOST_FAILURES]),
        "conventions": tuple(
            _worded(name, fault_named(name).summary, each.remedy) for name, each in conventions.items()
        ),
        "known_bugs": _names(bugs),
        "stale": () if unexcused or doubts else tuple(_stale(declared, setting, refuted, bugs)),
        "left_out": tuple(judgement.left_out),
        "evidence": max((result.evidence for result in results), key=len),
        "first_step": None if evidence.case.seed else _first_step(evidence),
    }


def _stale(
    declared: Declarations, setting: Setting, refuted: set[str], shown: Sequence[KnownBug]
) -> Iterator[str]:
    due = (each.fault for each in declared.convention if each.is_due(setting.versions))
    yield from (f"convention {fault}" for fault in dict.fromkeys(due) if fault in refuted)
    for bug in declared.bug:
        absent = bug.fault in refuted if bug.fault else not bug.intermittent
        if absent and bug not in shown and bug.is_due(setting.versions):
            yield f"bug {bug.name}"


def _first_step(evidence: WhatIf) -> FirstStep:
    steps = [trace.steps[0] for trace in evidence.record]
    result, before = steps[0].result, evidence.inputs.state.params
    absent = {name: np.zeros(x.shape) for name, x in before.items()}  # frozen or unused
    loss = float(whole_loss(steps))
    return FirstStep(
        loss=loss if math.isfinite(loss) else None,
        gradient=None if result.hidden_grads else sketch(absent | result.grads, absent),
        update=sketch(steps[0].state.params, before),
    )


def _names(bugs: Sequence[KnownBug]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_worded(bug.name, bug.summary, bug.remedy) for bug in bugs))


def _worded(name: str, summary: str, remedy: str) -> str:
    return f"{name}: {summary}" + (remedy and f"; remedy: {remedy}")


def _worst_of_each_stage(findings: Sequence[Finding]) -> dict[str, Finding]:
    by_stage = {stage: [finding for finding in findings if finding.stage == stage] for stage in STAGES}
    return {
        stage: max(found, key=lambda f: (not f.ok, f.score or 0))
        for stage, found in by_stage.items()
        if found
    }
