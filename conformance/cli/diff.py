"""`conformance diff`."""

import sys
from pathlib import Path

import click

from conformance.cli.output import say
from conformance.cli.report import installed_references


@click.command()
@click.argument("old", type=Path)
@click.argument("new", type=Path)
def diff(old: Path, new: Path) -> None:
    """Say what broke, was fixed or drifted between two folders of results."""
    from conformance.report.changes import compare_runs, diff_status
    from conformance.report.changes_text import describe
    from conformance.report.folders import read_runs
    from conformance.report.view import Report

    installed = installed_references()
    comparisons = compare_runs(*(Report(read_runs([folder]), installed) for folder in (old, new)))
    say(describe(comparisons).encode(), nl=False)
    sys.exit(diff_status(comparisons))
