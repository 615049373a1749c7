"""Writes a finding's standalone script, and runs it to see that it shows the same."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from conformance.curation.fuzz.scripts import NoScript, Wrong, script
from conformance.diagnosis.what_if import WhatIf
from conformance.faults import fault_named
from conformance.files import write_atomically
from conformance.results.case import CaseResult, parts_of
from conformance.results.finding import LIMIT, Place
from conformance.runner.backends import mode_named
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.runner.workers.serve import Attempt

SCRIPT = "script.py"
_LEAST_SECONDS = 60.0  # a script has to import its framework, which a case's timeout does not allow for


def reproduce(engine: Engine, job: Job, attempt: Attempt | None, result: CaseResult, folder: Path) -> str:
    """Returns what the reader should know of the script."""
    try:
        wrong = None if result.status == "error" else _wrong(job, attempt, result)
        files = script(engine.adapter.name, job, wrong, device=engine.device)
    except NoScript as reason:
        return f"no script: {reason}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, [content])
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **mode_named(engine.adapter, job.mode).environment}
    seconds = max(engine.timeout, _LEAST_SECONDS)
    try:
        ran = subprocess.run(
            [sys.executable, SCRIPT], cwd=folder, env=environment, timeout=seconds, capture_output=True
        )
    except subprocess.TimeoutExpired:
        return f"{SCRIPT} does not end within {seconds:g} s"
    if not ran.returncode:
        return f"{SCRIPT} does not show it, so the cause may lie in the adapter"
    # A script that breaks for a reason of its own has no verdict, or another error.
    sign = b"\nexpected" if wrong else result.message.partition(":")[0].encode()
    if sign in b"\n" + ran.stdout + ran.stderr or (not wrong and ran.returncode < 0):
        return f"{SCRIPT} shows it with the framework alone"
    return f"{SCRIPT} fails, but in another way"


def _wrong(job: Job, attempt: Attempt | None, result: CaseResult) -> Wrong:
    if isinstance(attempt, tuple) and result.failures:
        conventions = [fault_named(parts_of(text)[0]) for text in result.conventions]
        judged = {
            each.at: each for each in WhatIf(job.case, job.inputs, attempt).judged(conventions).comparisons
        }
        for failure in result.failures:
            if seen := judged.get(Place(failure.stage, failure.tensor, failure.step or 0, failure.rank)):
                allowed = np.broadcast_to(LIMIT * seen.scale, seen.expected.shape)
                return Wrong(seen.at.step, seen.at.tensor, seen.expected, allowed, seen.at.stage)
    raise NoScript("no tensor has a wrong value to print")
