"""Options for `pytest --pyargs conformance.suite`, and the fixture for golden steps.

This loads in every project, so it imports nothing of ours until it is used.
"""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from conformance.steps.golden.fixture import Golden

_GOLDEN: pytest.StashKey[Golden] = pytest.StashKey()  # of a test that has not failed


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("conformance", "train-conformance").addoption
    option("--conformance-backend", metavar="BACKEND", help="The backend that conformance.suite checks.")
    option("--conformance-device", default="cpu", metavar="DEVICE", help="Such as cpu, cuda:1, mps or tpu.")
    option("--conformance-mode", action="append", default=[], metavar="NAME", help="Repeatable.")
    option("--conformance-all", action="store_true", help="Every mode that the device allows.")
    option("--conformance-strict", action="store_true", help="Fail on conventions and known bugs too.")
    option("--conformance-known-bugs", type=Path, metavar="FILE", help="More conventions and known bugs.")
    option("--conformance-cases", type=Path, metavar="FILE", help="Your own cases instead of the shared.")
    option("--conformance-out", type=Path, metavar="DIR", help="Keep the results for `conformance report`.")
    option("--conformance-update", action="store_true", help="Record golden steps anew instead of comparing.")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.conformance_backend:
        from conformance.suite.collector import Collector, Sampler

        config.pluginmanager.register(Sampler())
        if not hasattr(config, "workerinput"):  # not in pytest-xdist's workers
            config.pluginmanager.register(Collector(config.option.conformance_out))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if not report.passed and _GOLDEN in item.stash:
        del item.stash[_GOLDEN]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    yield  # raises if any fixture's teardown does
    if _GOLDEN in item.stash:
        item.stash[_GOLDEN].finish()


@pytest.fixture
def conformance_golden(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Golden:
    """conformance.record without the folder: the steps are compared with those stored beside the test."""
    from conformance.steps.golden.fixture import Golden

    name = request.node.nodeid.partition("::")[2].replace("::", ".")
    update = request.config.getoption("--conformance-update")
    golden = Golden(request.path, name, tmp_path_factory.mktemp("steps"), update=update)
    request.node.stash[_GOLDEN] = golden
    return golden
