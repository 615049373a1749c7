"""The parity table, and what a reader needs beside it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import get_args

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from conformance.report.explain import explain
from conformance.report.result import Outcome, Result
from conformance.report.unlock import next_steps
from conformance.spec.finding import Status

_STATUSES: tuple[Status, ...] = get_args(Status)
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


def print_report(outcomes: Sequence[Outcome], console: Console) -> None:
    results = [result for outcome in outcomes for result in outcome.results]

    def say(text: str) -> None:
        console.print(Text(text), soft_wrap=True)

    if results:
        console.print(_parity_table(outcomes))
        say("conv: convention, n/a: unsupported, incon: inconclusive\n")
    sections: dict[str, Callable[[Result], Iterable[str]]] = {
        "Conventions": lambda result: result.conventions,
        "Known bugs": lambda result: result.known_bugs,
        "Stale declarations": lambda result: result.stale,
        "Unsupported": lambda result: (
            [result.message] * (result.status == "unsupported" and not result.lacks)
        ),
        "Inconclusive": lambda result: [result.message] * (result.status == "inconclusive"),
    }
    for title, remarks in sections.items():
        counts = Counter((result.backend, remark) for result in results for remark in remarks(result))
        if counts:
            lines = (
                f"  {backend}: {remark} ({count})" for (backend, remark), count in sorted(counts.items())
            )
            say("\n".join([title, *lines, ""]))
    for outcome in outcomes:
        if steps := list(islice(next_steps(outcome.results), _MOST_STEPS)):
            lines = (f"  {', '.join(added)}: {count} more" for added, count in steps)
            say(
                "\n".join(
                    [f"What would unlock the most cases for {outcome.run.backend}, in turn", *lines, ""]
                )
            )
    wrong = [result for result in results if result.status in ("fail", "error")]
    for result in wrong[:_MOST_EXPLAINED]:
        say(explain(result) + "\n")
    if len(wrong) > _MOST_EXPLAINED:
        say(f"and {len(wrong) - _MOST_EXPLAINED} more; `conformance report --format json` has them all\n")
    for line in (*_about_references(outcomes), *map(_headline, outcomes)):
        say(line)


def _parity_table(outcomes: Sequence[Outcome]) -> Table:
    """Families of cases down, runs across; modes down too, where there are several."""
    ran = [outcome for outcome in outcomes if outcome.results]
    cells: dict[str, list[list[Result]]] = defaultdict(lambda: [[] for _ in ran])
    for column, outcome in enumerate(ran):
        for result in outcome.results:
            cells[result.case.partition("/")[0]][column].append(result)
    for column, outcome in enumerate(ran):
        if len({result.mode for result in outcome.results}) > 1:
            for result in outcome.results:
                cells[f"mode {result.mode}"][column].append(result)
    table = Table(
        "cases", *(Column(Text(f"{o.run.backend} {o.run.device}")) for o in ran), box=box.SIMPLE_HEAD
    )
    for row, by_run in cells.items():
        table.add_row(Text(row), *(_tally(results, _SHORT) for results in by_run))
    return table


def _tally(results: Sequence[Result], names: dict[str, str]) -> Text:
    counts = Counter(result.status for result in results)
    return Text(", ").join(
        Text(f"{counts[status]} {names.get(status, status)}", _STYLES.get(status, "bold red"))
        for status in _STATUSES
        if counts[status]
    )


def _about_references(outcomes: Sequence[Outcome]) -> Iterable[str]:
    if len({outcome.run.references for outcome in outcomes if outcome.results}) > 1:
        yield "These runs were judged against different references."
    judged = {r.case: r for outcome in outcomes for r in outcome.results if r.stages and not r.seed}
    counts = Counter(len(result.witnesses) for result in judged.values())
    if counts[0] or counts[1]:
        yield f"References: {counts[2]} witnessed by two frameworks, {counts[1]} by one, {counts[0]} by none."


def _headline(outcome: Outcome) -> str:
    run, results = outcome.run, outcome.results
    title = f"{run.backend} {run.device}"
    if run.not_run:
        return f"{title}: NOT RUN: {run.not_run}"
    summary = [_tally(results, {}).plain or "no results"]
    right = [result for result in results if result.status in ("pass", "convention")]
    if scores := [worst.score for result in right for worst in result.stages.values() if worst.score]:
        summary.append(f"worst passing score {max(scores):.1f} of 8")
    if outcome.interrupted:
        summary.append(f"INTERRUPTED after {len(results)} of {run.planned}")
    about = [*(f"{name} {version}" for name, version in run.versions.items()), run.hardware]
    return "\n  ".join(
        filter(None, [f"{title}: {'; '.join(summary)}", ", ".join(filter(None, about)), run.note])
    )
