"""From what a backend did, and what is declared about it, to a result."""

import math
import re
import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.adapter import Unsupported
from conformance.faults import fault_named
from conformance.faults.contract import adapter_problems
from conformance.faults.diagnosis import diagnose
from conformance.faults.evidence import Evidence
from conformance.faults.fault import Fault
from conformance.faults.symptoms import Symptoms
from conformance.judge import Judgement
from conformance.judge.cache import NO_CACHE, Cache
from conformance.judge.expected import first_step
from conformance.judge.stages import STAGES, whole_loss
from conformance.report.result import Result
from conformance.report.sketch import FirstStep, sketch
from conformance.report.text import printable
from conformance.runner.execute import Job, Lacking
from conformance.runner.serve import Attempt, Crash
from conformance.spec import Arrays
from conformance.spec.declarations import Declarations, KnownBug, Setting, matches
from conformance.spec.finding import Finding

_MOST_FAILURES = 50


def verdict(
    job: Job,
    attempt: Attempt,
    setting: Setting,
    declarations: Declarations,
    reference: Arrays | None,
    cache: Cache = NO_CACHE,
) -> Result:
    declared = declarations.scoped(job.case, setting)
    if isinstance(attempt, Unsupported):
        lacks = attempt.args if isinstance(attempt, Lacking) else ()
        fields: dict[str, Any] = {"status": "unsupported", "message": str(attempt), "lacks": lacks}
    elif isinstance(attempt, Crash) and attempt.breach:
        fields = {
            "status": "error",
            "message": "the adapter broke its contract",
            "contract": (attempt.message,),
        }
    elif isinstance(attempt, Crash):
        bugs = [bug for bug in declared.bug if bug.error and re.search(bug.error, attempt.message)]
        fields = {
            "status": "known" if bugs else "error",
            "message": attempt.message,
            "known_bugs": _names(bugs),
        }
    else:
        fields = _judged(Evidence(job.case, job.inputs, attempt), setting.device, declared, reference, cache)
    return Result(
        case=job.case.name,
        backend=setting.backend,
        device=setting.device,
        mode=job.mode,
        seed=job.case.seed,
        **fields,
    )


def rerun_command(backend: str, result: Result, files: Sequence[str] = ()) -> str:
    options = [*files, "--mode", result.mode, "-k", result.case]
    if result.device != "cpu":
        options += ["--device", result.device]
    if result.seed:
        options += ["--seeds", str(result.seed)]
    options += ["--out", "rerun"]  # or this one case would replace the run that it came from
    return printable(shlex.join(["conformance", "run", backend, *options]))  # a path need not be Unicode


def _judged(
    evidence: Evidence, device: str, declared: Declarations, reference: Arrays | None, cache: Cache
) -> dict[str, Any]:
    def judged(conventions: Sequence[Fault]) -> Judgement:
        altered = conventions or len(evidence.record) > 1
        canonical = first_step(evidence.case, evidence.inputs) if altered else None
        kept = cache.under(tuple(fault.name for fault in conventions))
        return evidence.judged(
            conventions, device=device, reference=reference, canonical=canonical, cache=kept
        )

    named = [fault_named(convention.fault) for convention in declared.convention]
    conventions = evidence.touching(named) if named else []
    judgement, stale = judged(conventions), []
    if conventions and judgement.failures and not (plain := judged([])).failures:
        judgement, conventions, stale = plain, [], [f"convention {fault.name}" for fault in conventions]

    failures = judgement.failures
    bugs = [bug for bug in declared.bug if any(_names_tensor(bug, finding) for finding in failures)]
    stale += [f"bug {bug.name}" for bug in declared.bug if bug not in bugs and not bug.intermittent]

    def excused(finding: Finding) -> bool:
        return any(_excuses(bug, finding, failures) for bug in bugs)

    unexcused = [finding for finding in failures if not excused(finding)]
    needed = _needed(evidence, judgement, conventions)
    results = [step.result for trace in evidence.record for step in trace.steps]
    idle = [result.evidence or "the mode was not engaged" for result in results if not result.engaged]
    statuses = {"fail": unexcused, "known": bugs, "inconclusive": idle, "convention": needed, "pass": True}
    status = next(status for status, holds in statuses.items() if holds)
    shown, symptoms = unexcused or failures, Symptoms(evidence, judgement, conventions, excused)
    return {
        "status": status,
        "stage": shown[0].stage if shown else None,
        "diagnosis": tuple(diagnose(symptoms)) if unexcused else (),
        "contract": tuple(adapter_problems(symptoms, device)) if unexcused else (),
        "message": idle[0] if status == "inconclusive" else "",
        "stages": _worst_of_each_stage(judgement.findings),
        "failures": tuple(shown[:_MOST_FAILURES]),
        "conventions": tuple(f"{fault.name}: {fault.summary}" for fault in needed),
        "known_bugs": _names(bugs),
        "stale": () if unexcused or idle else tuple(stale),
        "left_out": tuple(judgement.left_out),
        "evidence": max((result.evidence for result in results), key=len),
        "first_step": None if evidence.case.seed else _first_step(evidence),
    }


def _first_step(evidence: Evidence) -> FirstStep:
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
    return tuple(f"{bug.name}: {bug.summary}" for bug in bugs)


def _names_tensor(bug: KnownBug, finding: Finding) -> bool:
    return finding.stage != "reference" and matches(finding.tensor, bug.tensors)


def _excuses(bug: KnownBug, finding: Finding, failures: Sequence[Finding]) -> bool:
    first = min(failure.step or 0 for failure in failures if _names_tensor(bug, failure))
    if finding.stage == "reference":  # it spans the whole first step, so it cannot hold if that was hit
        return first <= 1
    return _names_tensor(bug, finding) or (bug.spoils_later_steps and (finding.step or 0) > first)


def _needed(evidence: Evidence, judgement: Judgement, conventions: Sequence[Fault]) -> list[Fault]:
    """The conventions without which something that holds would not."""
    holding = [c for c in judgement.comparisons if c.ok and c.stage != "reference"]

    def breaks_under(kept: Sequence[Fault]) -> bool:
        return not all(comparison.ok for comparison in evidence.compared(kept, holding))

    if not conventions or not breaks_under([]):
        return []
    if len(conventions) == 1:
        return list(conventions)
    return [c for c in conventions if breaks_under([o for o in conventions if o is not c])] or list(
        conventions
    )


def _worst_of_each_stage(findings: Sequence[Finding]) -> dict[str, Finding]:
    by_stage = {stage: [finding for finding in findings if finding.stage == stage] for stage in STAGES}
    return {
        stage: max(found, key=lambda f: (not f.ok, f.score or 0))
        for stage, found in by_stage.items()
        if found
    }
