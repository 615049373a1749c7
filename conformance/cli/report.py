"""`conformance report`."""

import os
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click
from rich.console import Console

from conformance.cli.output import say, strict_option
from conformance.errors import InputError
from conformance.files import write_atomically
from conformance.report.checks import read_checks
from conformance.report.folders import RESULTS, RUN, read_runs
from conformance.report.json_document import as_json
from conformance.report.junit import as_junit
from conformance.report.markdown import as_markdown
from conformance.report.terminal import as_text, show
from conformance.report.view import Report
from conformance.runner.references import References

_FORMATS = ("terminal", "html", "markdown", "json", "junit")
_SUFFIXES = {".html": "html", ".htm": "html", ".md": "markdown", ".json": "json", ".xml": "junit"}


@click.command()
@click.argument("sources", nargs=-1, required=True, type=Path, metavar="RESULTS...")
@click.option(
    "--format", "form", type=click.Choice(_FORMATS), help="[default: by FILE's extension, else terminal]"
)
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write here instead of printing.")
@strict_option
def report(sources: tuple[Path, ...], form: str | None, output: Path | None, strict: bool) -> None:
    """Show results side by side.

    Each of RESULTS is a folder of runs, a zip archive of one, or the JSON of a check of your own model.
    """
    if output and output.name in (RUN, RESULTS):
        raise InputError(f"{output}: result files have that name; give the report another")
    if output and os.path.realpath(output) in map(os.path.realpath, sources):
        raise InputError(f"{output}: the report would replace what it is made from; give it another name")
    files = [given for given in dict.fromkeys(sources) if _is_check(given)]
    view = read_report([given for given in sources if given not in files], files)
    if output and str(output) != "-":
        _write(output, _rendered(view, form or _SUFFIXES.get(output.suffix.lower(), "terminal"), strict))
    else:
        print_report(view, form or "terminal", strict)
    sys.exit(view.exit_status(strict=strict))


def read_report(folders: Sequence[Path], checks: Sequence[Path] = ()) -> Report:
    with ExitStack() as stack:
        runs = read_runs([_unpacked(given, stack) for given in folders])
    return Report(runs, installed_references(), read_checks(checks))


def _is_check(given: Path) -> bool:
    return (
        given.suffix.lower() != ".zip" and not given.is_dir() and (given.exists() or given.suffix == ".json")
    )


def _unpacked(given: Path, stack: ExitStack) -> Path:
    """A zip archive, such as an offline host leaves, stands for the folder that it holds."""
    if given.suffix.lower() != ".zip" or not given.is_file():
        return given
    place = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    try:
        with zipfile.ZipFile(given) as archive:
            if not any(Path(name).name == RUN for name in archive.namelist()):
                raise InputError(f"{given}: no results in this archive")
            archive.extractall(place / given.name)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{given}: damaged: {error}") from None
    return place / given.name


def print_report(view: Report, form: str = "terminal", strict: bool = False) -> None:
    if form == "terminal" and sys.stdout and sys.stdout.isatty():
        show(view, Console())
    else:
        say(_rendered(view, form, strict), nl=False)


def installed_references() -> str:
    """Their digest, or nothing: a report does not need them."""
    try:
        return References().digest()
    except InputError:
        return ""


def _rendered(view: Report, form: str, strict: bool) -> bytes:
    """UTF-8, whatever the locale is."""
    if form == "html":  # every run ends with a report, and should not wait for Jinja to load
        from conformance.report.page import as_html

        return as_html(view).encode()
    if form == "junit":
        return as_junit(view, strict=strict).encode()
    return {"terminal": as_text, "markdown": as_markdown, "json": as_json}[form](view).encode()


def _write(path: Path, content: bytes) -> None:
    """In one rename, so that a failure leaves the earlier report whole."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(content)
        else:
            write_atomically(Path(os.path.realpath(path)) if path.is_symlink() else path, [content])
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None
