"""Markdown for a pull request or a job summary. Each part has a budget, so the whole always fits."""

import re
from collections.abc import Iterable, Iterator, Sequence

from conformance.errors import printable
from conformance.report.labels import when
from conformance.report.parity import HOW_MEASURED, QUANTITIES
from conformance.report.view import REMARKS, Column, Report, tally
from conformance.results.case import WRONG, CaseResult
from conformance.results.text import clipped

# In bytes. Three large parts and eleven small ones stay under the 65,536 of a comment on GitHub.
_LARGE, _SMALL = 9000, 3200
_LONGEST_TEXT, _MOST_LINES, _MOST_STEPS = 240, 12, 8

# Text of these characters means nothing in Markdown, and GitHub links nothing in it.
_PLAIN = re.compile(r"(?!\d+[.)] )[^\W_](?:[^\W_]|[ ,;.()/+='%±×√…-]|:(?= |\d\d\b)|(?<=[^\W_])_(?=[^\W_]))*")


def as_markdown(report: Report) -> str:
    return "\n\n".join(filter(None, _parts(report))) + "\n"


def _parts(report: Report) -> Iterator[str]:
    yield f"## Conformance: {report.verdict}"
    labelled = [
        f"> - **{_text(c.title)}**: {_text(label.text)}" for c in report.columns for label in c.labels
    ]
    yield _within(_LARGE, [*(f"> - **{warning}**" for warning in report.warnings), *labelled])
    headings = ["backend", "results", "worst passing score", "versions", "hardware", "started"]
    yield _table(_LARGE, headings, map(_headline, report.columns)) if report.columns else ""
    yield _within(_SMALL, [f"- {_text(c.title)}: {_text(c.run.note)}" for c in report.columns if c.run.note])
    yield report.witnesses
    checks = [
        _fenced([printable(x.title), *x.result.summary().split("\n")[:_MOST_LINES]]) for x in report.checks
    ]
    yield _within(_SMALL, checks)
    if report.wrong:
        causes = [
            f"- {_text(x.text)} ({len(x.results)}): {_text(str(report.extent(x)))}" for x in report.causes
        ]
        yield f"### Failures\n\n{_within(_SMALL, causes)}"
        wrong = [_explained(column, result) for column, result in report.wrong]
        yield _folded("Each failure", _within(_LARGE, wrong))
    if report.pairs:
        rows = ([_text(report.pair_title(p)), *p.cells] for p in report.pairs)
        distances = _table(_SMALL, ["backends", *QUANTITIES], rows)
        yield _folded("Distance between backends", f"{distances}\n\n{HOW_MEASURED}")
    yield from (_folded(heading, _remarks(report, heading)) for heading in REMARKS)
    steps = [
        f"- **{_text(column.title)}**: {_text(added)} ({count} more)"
        for column in report.ran
        for added, count in column.features_to_add[:_MOST_STEPS]
    ]
    yield _folded("What would unlock the most cases, in turn", _within(_SMALL, steps))


def _headline(column: Column) -> list[str]:
    run = column.run
    if run.not_run and not column.results:
        return [_text(column.title), "**not run**", "", "", "", ""]
    results = re.sub(rf"\d+ ({'|'.join(WRONG)})", r"**\g<0>**", tally(column.results))
    results += "".join(f", **{label.kind}**" for label in column.labels)
    about = map(_text, [column.versions, run.hardware, when(run)])
    return [_text(column.title), results, column.worst_passing, *about]


def _remarks(report: Report, heading: str) -> str:
    commonest = sorted(report.remarks(heading), key=lambda remark: -remark[2])
    return _within(
        _SMALL, [f"- **{_text(c.title)}**: {_text(text)} ({count})" for c, text, count in commonest]
    )


def _explained(column: Column, result: CaseResult) -> str:
    *lines, rerun = result.summary().split("\n")
    return _fenced([*lines[:_MOST_LINES], rerun, *[f"  run: {printable(column.title)}"] * column.has_twin])


def _fenced(lines: Iterable[str]) -> str:
    block = "\n".join(clipped(line, _LONGEST_TEXT) for line in lines)
    fence = _longer_than_backticks(block) + "``"
    return f"{fence}text\n{block}\n{fence}"


def _text(text: str) -> str:
    """A code span, unless it is plain: escapes would not stop GitHub from linking @names and addresses."""
    text = clipped(text, _LONGEST_TEXT).strip()
    if not text or (_PLAIN.fullmatch(text) and "www." not in text.lower()):
        return text
    ticks, space = _longer_than_backticks(text), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _longer_than_backticks(text: str) -> str:
    return "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)


def _table(budget: int, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [headings, ["---"] * len(headings), *rows]
    return _within(budget, ["| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in cells])


def _folded(summary: str, body: str) -> str:
    return body and f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _within(budget: int, items: Sequence[str]) -> str:
    for fitting, item in enumerate(items):
        budget -= len(item.encode()) + 1
        if budget < 0:
            return "\n".join([*items[:fitting], f"\nand {len(items) - fitting} more, in the HTML report"])
    return "\n".join(items)
