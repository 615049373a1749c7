"""What the commands share: options, progress and printing."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance.errors import printable, printable_lines

if TYPE_CHECKING:
    from conformance.results.result import Result

select_option = click.option(
    "-k", "expression", metavar="EXPR", help="Only cases whose names match, as in 'adam and not scaler'."
)
cases_option = click.option(
    "--cases", "file", type=Path, metavar="FILE", help="The CASES of your Python file, instead of the shared."
)
strict_option = click.option("--strict", is_flag=True, help="Exit 1 on conventions and known bugs too.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")


def say(text: str | bytes, *, nl: bool = True, err: bool = False) -> None:
    """A reader that has left, as `head` does, neither stops the work nor changes the exit status."""
    if isinstance(text, str):
        text = printable_lines(text)
    else:  # only JSON leaves these control characters as they are, and it reads them escaped too
        text = re.sub(rb"\x7f|\xc2[\x80-\x9f]", lambda found: b"\\u%04x" % found[0][-1], text)
    try:
        click.echo(text, nl=nl, err=err)
    except BrokenPipeError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), (sys.stderr if err else sys.stdout).fileno())


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each item. Logs get a line per tenth instead of a bar."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(printable(label)), total=total)

        def tick() -> None:
            bar.advance(task)
            done = int(bar.tasks[0].completed)
            if not console.is_terminal and total >= 50 and done * 10 // total > (done - 1) * 10 // total:
                say(f"{label}: {done} of {total}", err=True)

        yield tick


def print_json(value: object) -> None:
    import msgspec

    say(msgspec.json.format(msgspec.json.encode(value)))


def finish(result: "Result", as_json: bool) -> None:
    from conformance.results.finding import exit_status

    say(result.to_json().encode() if as_json else result.summary())  # JSON is UTF-8 whatever the terminal is
    sys.exit(exit_status([result.status]))
