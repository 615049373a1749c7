"""`conformance report`."""

import io
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance.cli.output import strict_option
from conformance.errors import InputError

if TYPE_CHECKING:
    from conformance.report.view import Report

_FORMATS = ("terminal", "html", "markdown", "json", "junit")
_FILE_WIDTH = 160


@click.command()
@click.argument("folders", nargs=-1, required=True, type=Path, metavar="DIR...")
@click.option("--format", "form", type=click.Choice(_FORMATS), default="terminal", show_default=True)
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write here instead of printing.")
@strict_option
def report(folders: tuple[Path, ...], form: str, output: Path | None, strict: bool) -> None:
    """Show the results under each DIR side by side."""
    from rich.console import Console

    from conformance.report import overall_status
    from conformance.report.folders import RESULTS, RUN, read_outcomes
    from conformance.report.terminal import show
    from conformance.report.view import Report

    if output and output.name in (RUN, RESULTS):
        raise InputError(f"{output}: result files have that name; give the report another")
    outcomes = read_outcomes(folders)
    view = Report(outcomes, installed_references())
    if output and str(output) != "-":
        _write(output, _rendered(view, form, strict).encode())
    elif form == "terminal" and sys.stdout.isatty():
        show(view, Console())
    else:
        click.echo(_rendered(view, form, strict).encode(), nl=False)  # UTF-8 whatever the locale is
    sys.exit(overall_status(outcomes, strict=strict))


def installed_references() -> str:
    """Their digest, or nothing: a report does not need them."""
    from conformance.runner.references import References

    try:
        return References().digest()
    except InputError:
        return ""


def _rendered(view: "Report", form: str, strict: bool) -> str:
    from rich.console import Console

    from conformance.report import html, json_document, junit, markdown, terminal

    if form == "terminal":
        text = io.StringIO()
        terminal.show(view, Console(file=text, width=_FILE_WIDTH))
        return text.getvalue()
    if form == "junit":
        return junit.as_junit(view, strict=strict)
    return {"html": html.as_html, "markdown": markdown.as_markdown, "json": json_document.as_json}[form](view)


def _write(path: Path, content: bytes) -> None:
    """In one rename, so that a failure leaves the earlier report whole."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(content)
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".conformance-{os.getpid()}.part")
        try:
            draft.write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
