"""What the commands share: options, progress and printing."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance.errors import printable, printable_lines

if TYPE_CHECKING:
    from conformance.results.result import Result

_MANY = 50  # items
_REPEAT_SECONDS = 10.0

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
def _now_and_then(action: Callable[[], object]) -> Iterator[None]:
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(_REPEAT_SECONDS):
            action()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def progress(label: str, total: int) -> Iterator[tuple[Callable[[], None], Callable[[str], None]]]:
    """Yields a function to call after each item, and one to say what is being done.

    Instead of a bar, a log gets a line per tenth of many items, and now and then what is being done.
    """
    from rich import progress as bars
    from rich.console import Console

    console, started = Console(stderr=True), time.monotonic()
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    bar = bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task, done, work = bar.add_task(printable(label), total=total), 0, ""

    def log() -> None:
        if not console.is_terminal:
            detail = work and f", {work}, after {time.monotonic() - started:.0f} s"
            say(f"{label}: {done} of {total}{detail}", err=True)

    def tick() -> None:
        nonlocal done
        done += 1
        bar.advance(task)
        if total >= _MANY and done * 10 // total > (done - 1) * 10 // total:
            log()

    def doing(what: str) -> None:
        nonlocal work
        work = what
        bar.update(task, description=printable(f"{label}: {what}"))
        if total < _MANY:
            log()

    with _now_and_then(lambda: log() if work else None), bar:
        yield tick, doing


@contextmanager
def status(text: Callable[[], str]) -> Iterator[None]:
    """For work that has no total. A terminal shows a line that changes, and a log gets one now and then."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console, started = Console(stderr=True), time.monotonic()

    def line() -> str:
        return printable(f"{timedelta(seconds=round(time.monotonic() - started))} {text()}")

    live = Live(get_renderable=lambda: Text(line()), console=console, transient=True)
    with live if console.is_terminal else _now_and_then(lambda: say(line(), err=True)):
        yield


def print_json(value: object) -> None:
    import msgspec

    say(msgspec.json.format(msgspec.json.encode(value)))


def finish(result: "Result", as_json: bool) -> None:
    from conformance.results.finding import exit_status

    say(result.to_json().encode() if as_json else result.summary())  # JSON is UTF-8 whatever the terminal is
    sys.exit(exit_status([result.status]))
