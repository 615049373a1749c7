"""`conformance report`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance.cli.output import say, strict_option
from conformance.errors import InputError

if TYPE_CHECKING:
    from conformance.report.view import Report

_FORMATS = ("terminal", "html", "markdown", "json", "junit")
_SUFFIXES = {".html": "html", ".htm": "html", ".md": "markdown", ".json": "json", ".xml": "junit"}


@click.command()
@click.argument("folders", nargs=-1, required=True, type=Path, metavar="DIR...")
@click.option(
    "--format", "form", type=click.Choice(_FORMATS), help="[default: by FILE's extension, else terminal]"
)
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write here instead of printing.")
@strict_option
def report(folders: tuple[Path, ...], form: str | None, output: Path | None, strict: bool) -> None:
    """Show the results under each DIR side by side."""
    from conformance.report.folders import RESULTS, RUN, read_runs
    from conformance.report.view import Report

    if output and output.name in (RUN, RESULTS):
        raise InputError(f"{output}: result files have that name; give the report another")
    view = Report(read_runs(folders), installed_references())
    if output and str(output) != "-":
        _write(output, _rendered(view, form or _SUFFIXES.get(output.suffix.lower(), "terminal"), strict))
    else:
        print_report(view, form or "terminal", strict)
    sys.exit(view.exit_status(strict=strict))


def print_report(view: "Report", form: str = "terminal", strict: bool = False) -> None:
    from rich.console import Console

    from conformance.report.terminal import show

    if form == "terminal" and sys.stdout and sys.stdout.isatty():
        show(view, Console())
    else:
        say(_rendered(view, form, strict), nl=False)


def installed_references() -> str:
    """Their digest, or nothing: a report does not need them."""
    from conformance.runner.references import References

    try:
        return References().digest()
    except InputError:
        return ""


def _rendered(view: "Report", form: str, strict: bool) -> bytes:
    """UTF-8, whatever the locale is."""
    from conformance.report.terminal import as_text

    if form == "terminal":  # which every run ends with, and should not wait for Jinja to load
        return as_text(view).encode()

    from conformance.report import html, json_document, junit, markdown

    if form == "junit":
        return junit.as_junit(view, strict=strict).encode()
    writers = {"html": html.as_html, "markdown": markdown.as_markdown, "json": json_document.as_json}
    return writers[form](view).encode()


def _write(path: Path, content: bytes) -> None:
    """In one rename, so that a failure leaves the earlier report whole."""
    from conformance.files import write_atomically

    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(content)
        else:
            write_atomically(Path(os.path.realpath(path)) if path.is_symlink() else path, [content])
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None
