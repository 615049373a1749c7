"""Runs cases on an adapter object in this process, and judges them as `conformance run` would."""

from unittest.mock import patch

from conformance.runner.case_files import load_cases
from conformance.runner.components import cases_for
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.runner.workers.serve import attempt
from conformance.spec.inputs import generate


def results_of(adapter, *cases, mode=None):
    """Each case is a name or a Case."""
    among = cases_for(adapter, load_cases())
    with patch("conformance.runner.engine.load_adapter", return_value=adapter):
        engine = Engine("numpy", cases=among)
    adapter.open_device("cpu")
    for each in cases:
        case = among.cases[each] if isinstance(each, str) else each
        job = Job(case, generate(case), mode or adapter.modes[0].name)
        is_stored = isinstance(each, str) and each not in among.derived
        reference = engine.references.load(case, job.inputs)[0] if is_stored else None
        yield engine.verdict(job, attempt(adapter, "cpu", job), reference)


def result_of(adapter, case, mode=None):
    return next(results_of(adapter, case, mode=mode))


def assert_pass(adapter, *cases, mode=None):
    for result in results_of(adapter, *cases, mode=mode):
        assert result.status == "pass", result.summary()
