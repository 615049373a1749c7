"""`conformance diff`."""

import sys
from pathlib import Path

import click

from conformance.cli.output import say
from conformance.cli.report import read_report
from conformance.report.changes import compare_runs, diff_status
from conformance.report.changes_text import describe


@click.command()
@click.argument("old", type=Path)
@click.argument("new", type=Path)
def diff(old: Path, new: Path) -> None:
    """Say what broke, was fixed or drifted between two folders of results."""
    diffs = compare_runs(read_report([old]), read_report([new]))
    say(describe(diffs).encode(), nl=False)
    sys.exit(diff_status(diffs))
