"""One test per case and mode, on the engine of `conformance run`."""

from collections.abc import Iterator

import pytest

from conformance.errors import InputError
from conformance.report.explain import explain
from conformance.runner.backends import load_adapter
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs, plan
from conformance.spec import Case
from conformance.spec.finding import exit_status


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option = metafunc.config.option
    try:
        if option.conformance_backend is None:
            raise InputError("name a backend, as in --conformance-backend torch")
        adapter = load_adapter(option.conformance_backend)
        device, modes = option.conformance_device, option.conformance_mode
        planned = plan(adapter, device, None, modes, every_mode=option.conformance_all)
    except InputError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    metafunc.parametrize(("case", "mode"), planned, ids=[f"{case.name}-{mode}" for case, mode in planned])


@pytest.fixture(scope="module")
def engine(pytestconfig: pytest.Config) -> Iterator[Engine]:
    option = pytestconfig.option
    try:
        backend, device = option.conformance_backend, option.conformance_device
        with Engine(backend, device, known_bugs=option.conformance_known_bugs) as engine:
            engine.describe((option.conformance_mode or [engine.adapter.modes[0].name])[0], planned=0)
            yield engine
    except InputError as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)


def test_step(engine: Engine, case: Case, mode: str, pytestconfig: pytest.Config) -> None:
    (result,) = engine.results(jobs([(case, mode)]))
    if exit_status([result.status], strict=pytestconfig.option.conformance_strict) == 1:
        pytest.fail(explain(result), pytrace=False)
    if result.status == "known":
        pytest.xfail("; ".join(result.known_bugs))
    if result.status in ("unsupported", "inconclusive"):
        pytest.skip(f"{result.status}: {result.message}")
