"""Gives a pytest run the selection, the result files and the exit status of `conformance run`."""

from collections import defaultdict
from pathlib import Path

import msgspec
import pytest

from conformance.errors import InputError, printable
from conformance.report.view import Report
from conformance.report.writer import ResultWriter
from conformance.results.case import CaseResult, Task
from conformance.results.run import Run, RunResults
from conformance.results.text import counted
from conformance.runner.backends import load_adapter, mode_named
from conformance.runner.plan import sample
from conformance.spec import Case

PROPERTY = "conformance"  # of a test's report, which pytest-xdist carries over from its workers
_INCONCLUSIVE = 3


def job_of(item: pytest.Item) -> tuple[Case, str] | None:
    """The case and mode of one of the suite's tests."""
    if not (isinstance(item, pytest.Function) and item.function.__module__ == "conformance.suite.test_cases"):
        return None
    return item.callspec.params["case"], item.callspec.params["mode"]  # type: ignore[return-value]


class Sampler:
    """Takes each mode's sample from what pytest's own selection has left, so that -k drops no mode."""

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        selected: dict[str, list[Case]] = defaultdict(list)
        for case, mode in filter(None, map(job_of, items)):
            selected[mode].append(case)
        if not selected:
            return
        adapter = load_adapter(config.option.conformance_backend)
        named = config.option.conformance_mode or [adapter.modes[0].name]
        taken = {
            (case.name, mode)
            for mode, cases in selected.items()
            for case in (cases if mode in named else sample(adapter, mode_named(adapter, mode), cases))
        }
        items[:] = [item for item in items if not (job := job_of(item)) or (job[0].name, job[1]) in taken]


class Collector:
    def __init__(self, root: Path | None) -> None:
        self._root = root
        self._run: Run | None = None
        self._results: dict[int, CaseResult] = {}  # by place in the plan
        self._writer: ResultWriter | None = None
        self._written = 0
        self._doubts: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        text = dict(report.user_properties).get(PROPERTY)
        # Or --junitxml would copy every result into its file.
        report.user_properties[:] = [each for each in report.user_properties if each[0] != PROPERTY]
        if report.when != "call" or text is None:
            return
        entry = msgspec.json.decode(str(text), type=tuple[Run, list[Task], int, CaseResult])
        self._run, plan, position, result = entry
        self._results[position] = result
        if self._root is None:
            return
        try:
            self._writer = self._writer or ResultWriter(self._root, self._run, plan)
            while self._written in self._results:
                self._writer.add(self._results[self._written])
                self._written += 1
        except InputError as error:
            self._results.clear()
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._writer:
            for position in sorted(self._results)[self._written :]:  # what an interruption left waiting
                self._writer.add(self._results[position])
            self._writer.close()
        if self._run and session.exitstatus == pytest.ExitCode.OK:
            report = Report([RunResults(self._run, list(self._results.values()))])
            if report.exit_status() == _INCONCLUSIVE:
                session.exitstatus = _INCONCLUSIVE
                self._doubts = [label.text for label in report.columns[0].labels] + [
                    f"{message} ({counted(count, 'test')})"
                    for _, message, count in report.remarks("Inconclusive")
                ]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._doubts:
            terminalreporter.section("conformance: inconclusive, so the exit status is 3", yellow=True)
            terminalreporter.line("\n".join(map(printable, self._doubts)))
