"""Writes the results of a pytest run into a folder, in the order of `conformance run`."""

from pathlib import Path

import msgspec
import pytest

from conformance.errors import InputError
from conformance.report.result import Result, Run
from conformance.report.writer import ResultWriter

PROPERTY = "conformance"  # of a test's report, which pytest-xdist carries over from its workers


class Collector:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._writer: ResultWriter | None = None
        self._early: dict[int, Result] = {}
        self._written = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        text = dict(report.user_properties).get(PROPERTY)
        if report.when != "call" or text is None:
            return
        run, position, result = msgspec.json.decode(str(text), type=tuple[Run, int, Result])
        self._early[position] = result
        try:
            self._writer = self._writer or ResultWriter(self._root, run)
            while self._written in self._early:
                self._writer.add(self._early.pop(self._written))
                self._written += 1
        except InputError as error:
            self._early.clear()
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)

    def pytest_sessionfinish(self) -> None:
        if self._writer:
            for position in sorted(self._early):  # what an interruption left waiting
                self._writer.add(self._early[position])
            self._writer.close()
