"""Closed pipes, odd terminals and bad options cost no result, and change no verdict."""

import io
import os
import subprocess
import sys

import pytest
from made_up import SAMPLE, conformance, result, write
from rich.console import Console

from conformance.cli import main, subcommand
from conformance.report.folders import read_runs
from conformance.report.terminal import show
from conformance.report.view import Report

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "conformance"]


@pytest.mark.parametrize("name", main.commands)
def test_help_lists_each_command_with_its_own_first_line(name):
    assert main.commands[name].help == subcommand(name).help.splitlines()[0]


def test_a_run_outlives_the_reader_of_its_progress_and_its_report(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as closed:
        run = [*COMMAND, "run", "numpy", "-k", "tf32/mlp", "--seeds", "50", "--out", tmp_path]
        assert (
            subprocess.run(run, stdout=closed, stderr=closed, check=False).returncode == 3
        )  # all unsupported
    (stored,) = read_runs([tmp_path])
    assert len(stored.results) == 50  # enough for lines of progress


def test_a_terminal_that_lacks_a_character_gets_it_spelt_out():
    script = f"""
import sys
sys.stdout.isatty = lambda: True
from conformance.cli import main
for arguments in (["report", {str(SAMPLE)!r}], ["list", "faults"]):
    try:
        main(arguments)
    except SystemExit as end:
        print(end.code, end="", file=sys.stderr)
"""
    environment = os.environ | {"PYTHONIOENCODING": "iso8859-2"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=False)
    assert done.stderr == b"10"
    assert b"\\xb1" in done.stdout
    assert b"\\u221a" in done.stdout


@pytest.mark.parametrize("columns", [0, 20])
def test_a_narrow_terminal_loses_no_cell(columns, tmp_path):
    for backend in "abcdefg":
        write(tmp_path / backend, [result("sgd/mlp", "inconclusive")], backend)
    show(Report(read_runs([tmp_path])), Console(file=(printed := io.StringIO()), width=columns))
    assert printed.getvalue().partition("conv:")[0].count("incon") == 7


def test_a_timeout_that_is_no_number_harms_no_results(tmp_path):
    done = conformance("run", "numpy", "--timeout", "nan", "--out", tmp_path)
    assert (done.exit_code, "--timeout" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_bad_input_is_named_under_pytest_xdist(tmp_path):
    options = ["--conformance-backend=numpy", "--conformance-known-bugs=absent.toml", "-n1", "-q"]
    command = [sys.executable, "-m", "pytest", "--pyargs", "conformance.suite", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == pytest.ExitCode.INTERRUPTED
    assert "absent.toml: No such file" in done.stdout
