"""Short ways to run and judge a case from a test."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from conformance.cases import catalogue
from conformance.judge import judge_all
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.record import expect
from conformance.oracle.step import simulate
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.runner.workers.serve import attempt
from conformance.spec.inputs import generate


def conformance(*arguments, cwd=None):
    """In a fork, so a test cannot set its hash seed or the variables that Python reads as it starts."""
    if sys.platform != "linux":
        return conformance_from_scratch(*arguments, cwd=cwd)
    server, arguments = _fork_server(), list(map(str, arguments))
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        request = [arguments, str(Path(cwd or ".").resolve()), dict(os.environ), [out.name, err.name]]
        print(json.dumps(request), file=server.stdin, flush=True)
        return subprocess.CompletedProcess(arguments, int(server.stdout.readline()), out.read(), err.read())


@cache
def _fork_server():
    command = [sys.executable, Path(__file__).with_name("forking.py")]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.communicate)
    return server


def conformance_from_scratch(*arguments, cwd=None):
    command = [sys.executable, "-m", "conformance", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)


def conformance_on_a_full_disk(size, *arguments):
    """No file can grow past `size`. The child sets that itself: `preexec_fn` can deadlock beside threads."""
    limited = f"import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
    script = f"{limited}; runpy.run_module('conformance', run_name='__main__')"
    command = [sys.executable, "-B", "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def check_here(backend, name, mode=None):
    """Runs in this process, where a test's patches reach the framework, and judges as a run would."""
    engine, case = Engine(backend), catalogue()[name]
    job = Job(case, generate(case), mode or engine.adapter.modes[0].name)
    engine.adapter.open_device("cpu")
    reference, _ = engine.references.load(case, job.inputs)
    return engine.verdict(job, attempt(engine.adapter, "cpu", job), reference)


def judged(case, inputs, record, **options):
    return judge_all(*expect(case, inputs, record, **options))


def correct_run(name, ranks=1):
    """(case, inputs, record) of a float32 NumPy run."""
    case = catalogue()[name]
    inputs = generate(case)
    return case, inputs, simulate(case, inputs, Arithmetic(dtype="float32"), ranks)


def with_step(record, number, result=None, state=None):
    """The record with fields of one step's result or state replaced."""
    steps = list(record[0].steps)
    step = steps[number - 1]
    steps[number - 1] = replace(
        step, result=replace(step.result, **result or {}), state=replace(step.state, **state or {})
    )
    return (replace(record[0], steps=tuple(steps)), *record[1:])
