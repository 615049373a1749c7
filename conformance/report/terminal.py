"""The parity table, and what a reader needs beside it."""

import io
from collections.abc import Iterable, Sequence

from rich import box, table
from rich.console import Console
from rich.text import Text

from conformance.errors import printable
from conformance.report.parity import HOW_MEASURED, QUANTITIES
from conformance.report.view import REMARKS, Column, Report, count_statuses, tally
from conformance.results.case import CaseResult

_STYLES = {
    "pass": "green",
    "convention": "cyan",
    "known": "yellow",
    "unsupported": "dim",
    "inconclusive": "yellow",
}
_SHORT = {"convention": "conv", "unsupported": "n/a", "inconclusive": "incon"}
_MOST_EXPLAINED = 25
_MOST_STEPS = 8
_FILE_WIDTH, _NARROWEST_COLUMN = 160, 10


def as_text(report: Report) -> str:
    """For a file or a pipe."""
    text = io.StringIO()
    show(report, Console(file=text, width=_FILE_WIDTH))
    return text.getvalue()


def show(report: Report, console: Console) -> None:
    # Given less room, Rich would leave cells out. The terminal wraps the longer lines instead.
    console.width = max(console.width, _NARROWEST_COLUMN * (max(len(report.ran), len(QUANTITIES)) + 1))

    def say(text: str) -> None:
        console.print(Text(text), soft_wrap=True)

    if report.ran:
        rows = ([_text(name), *map(_short_tally, cells)] for name, cells in report.families().items())
        console.print(_table(["cases", *(column.title for column in report.ran)], rows))
        say("conv: convention, n/a: unsupported, incon: inconclusive\n")
    if report.pairs:
        rows = ([_text(report.pair_title(p)), *map(_text, p.cells)] for p in report.pairs)
        console.print(_table(["distance", *QUANTITIES], rows))
        console.print(Text(HOW_MEASURED + "\n"))
    wrong = report.wrong
    if len(wrong) > _MOST_EXPLAINED:  # or each is explained below
        lines = [f"{cause.text} ({len(cause.results)}; {report.extent(cause)})" for cause in report.causes]
        say(_block("Failures", lines) + "\n")
    for heading in REMARKS:
        if lines := [f"{_name(column)}: {text} ({count})" for column, text, count in report.remarks(heading)]:
            say(_block(heading, lines) + "\n")
    for column in report.ran:
        if lines := [f"{added}: {count} more" for added, count in column.features_to_add[:_MOST_STEPS]]:
            say(_block(f"What would unlock the most cases for {_name(column)}, in turn", lines) + "\n")
    for column, result in wrong[:_MOST_EXPLAINED]:
        say(result.summary() + (f"\n  run: {printable(column.title)}\n" if column.has_twin else "\n"))
    if len(wrong) > _MOST_EXPLAINED:
        say(f"and {len(wrong) - _MOST_EXPLAINED} more; `conformance report --format html` has them all\n")
    for check in report.checks:
        say(f"{printable(check.title)}\n{check.result.summary()}\n")
    for line in filter(None, [*report.warnings, report.witnesses, *map(_headline, report.columns)]):
        say(line)


def _name(column: Column) -> str:
    """The backend alone, where that is the one on the CPU."""
    return column.title.removesuffix(" cpu")


def _text(text: str) -> Text:
    return Text(printable(text))


def _block(heading: str, lines: Iterable[str]) -> str:
    return "\n  ".join(map(printable, [heading, *filter(None, lines)]))


def _table(headings: Sequence[str], rows: Iterable[Sequence[Text]]) -> table.Table:
    columns = (table.Column(_text(heading), overflow="fold") for heading in headings)
    made = table.Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        made.add_row(*row)
    return made


def _short_tally(results: Sequence[CaseResult]) -> Text:
    return Text(", ").join(
        Text(f"{count} {_SHORT.get(status, status)}", _STYLES.get(status, "bold red"))
        for status, count in count_statuses(results).items()
    )


def in_one_line(column: Column) -> str:
    score = column.worst_passing and f"worst passing score {column.worst_passing}"
    parts = tally(column.results), score, *(label.text for label in column.labels)
    return f"{column.title}: {'; '.join(filter(None, parts))}"


def _headline(column: Column) -> str:
    if column.run.not_run and not column.results:
        return printable(f"{column.title}: {'; '.join(label.text for label in column.labels)}")
    return _block(in_one_line(column), [column.about, column.run.note])
