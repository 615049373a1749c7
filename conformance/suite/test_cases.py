"""One test per case and mode, on the engine of `conformance run`."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pytest

from conformance.errors import InputError, printable
from conformance.oracle.expect.cache import user_cache
from conformance.results.case import Task
from conformance.results.finding import exit_status
from conformance.results.run import Run
from conformance.runner.backends import load_adapter
from conformance.runner.case_files import load_cases
from conformance.runner.components import cases_for
from conformance.runner.engine import Engine
from conformance.runner.plan import Plan, asked_for, jobs, plan, tasks
from conformance.spec import Case
from conformance.suite.collector import PROPERTY, job_of


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    try:
        if option.conformance_backend is None:
            raise InputError("name a backend, as in --conformance-backend torch")
        adapter, cases = load_adapter(option.conformance_backend), load_cases(option.conformance_cases)
        device, modes = option.conformance_device, option.conformance_mode
        everything = cases_for(adapter, cases).select(None)
        planned = plan(adapter, device, everything, modes, every_mode=option.conformance_all)
        # Whole, since samples are taken once pytest has made its own selection.
        planned = plan(adapter, device, everything, list(dict.fromkeys(mode for _, mode in planned)))
    except InputError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    metafunc.parametrize(("case", "mode"), planned, ids=[f"{case.name}-{mode}" for case, mode in planned])


@pytest.fixture(scope="module")
def planned(request: pytest.FixtureRequest) -> Plan:
    """What is left after pytest's own selection."""
    return list(filter(None, map(job_of, request.session.items)))


@pytest.fixture(scope="module")
def unsent(planned: Plan) -> list[Task]:
    """The plan goes to the collector with the first result of each process."""
    return tasks(planned)


@pytest.fixture(scope="module")
def started(request: pytest.FixtureRequest, planned: Plan) -> Iterator[tuple[Engine, Run]]:
    option = request.config.option
    try:
        with Engine(
            option.conformance_backend,
            option.conformance_device,
            known_bugs=option.conformance_known_bugs,
            cases=cases_for(load_adapter(option.conformance_backend), load_cases(option.conformance_cases)),
            cache=user_cache(),
        ) as engine:
            for warning in engine.warnings:
                warnings.warn(warning, stacklevel=1)
            due = asked_for(planned, option.conformance_mode, [case for case, _ in planned])
            yield engine, engine.describe(planned, due, option.conformance_out or Path())
    except InputError as error:
        if hasattr(request.config, "workerinput"):  # pytest-xdist would drop the reason for an exit
            request.session.shouldstop = str(error)
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)


def test_step(
    started: tuple[Engine, Run],
    planned: Plan,
    unsent: list[Task],
    case: Case,
    mode: str,
    request: pytest.FixtureRequest,
) -> None:
    (engine, run), option = started, request.config.option
    (result,) = engine.results(jobs([(case, mode)]))
    entry = msgspec.json.encode((run, unsent, planned.index((case, mode)), result))
    unsent.clear()
    request.node.user_properties.append((PROPERTY, entry.decode()))
    if exit_status([result.status], strict=option.conformance_strict) == 1:
        pytest.fail(result.summary(), pytrace=False)
    if result.status == "known":
        pytest.xfail(printable("; ".join(result.known_bugs)))
    if result.status in ("unsupported", "inconclusive"):
        pytest.skip(printable(f"{result.status}: {result.message}"))
