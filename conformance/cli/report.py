"""`conformance report`."""

import sys
from pathlib import Path

import click

from conformance.cli.output import strict_option
from conformance.errors import InputError


@click.command()
@click.argument("folders", nargs=-1, required=True, type=Path, metavar="DIR...")
@click.option(
    "--format", "form", type=click.Choice(["terminal", "json"]), default="terminal", show_default=True
)
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write here instead of printing.")
@strict_option
def report(folders: tuple[Path, ...], form: str, output: Path | None, strict: bool) -> None:
    """Show the results under each DIR side by side."""
    from rich.console import Console

    from conformance.report import as_json, overall_status
    from conformance.report.folders import read_outcomes
    from conformance.report.terminal import print_report

    outcomes = read_outcomes(folders)
    try:
        with click.open_file(str(output or "-"), "w", encoding="utf-8") as file:
            if form == "json":
                file.write(as_json(outcomes).decode())
            else:
                print_report(outcomes, Console(file=file))
    except OSError as error:
        raise InputError(f"cannot write {output or 'the report'}: {error.strerror}") from None
    sys.exit(overall_status(outcomes, strict=strict))
