"""`conformance audit`."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext

import click

from conformance.cli.output import json_option, print_json, progress, say, select_option
from conformance.curation.audit import Confirmation, FaultSummary, auditable, confirm, matrix
from conformance.curation.fault_matrix import FIXED_TOLERANCES, PlantedRun
from conformance.errors import InputError
from conformance.results.finding import LIMIT
from conformance.runner.case_files import load_cases
from conformance.runner.engine import Engine


@click.command()
@click.argument("backend", required=False)
@select_option
@json_option
def audit(backend: str | None, expression: str | None, as_json: bool) -> None:
    """Plant every fault in every case on numpy, and confirm each on BACKEND."""
    cases = auditable(load_cases().select(expression))
    if not cases:
        raise InputError("the audit runs on numpy, which supports none of the selected cases")
    with Engine(backend) if backend else nullcontext() as engine:
        with progress("audit", len(cases)) as tick:
            correct, rows = matrix(cases, tick)
        if expression:  # a fault that these cases never meet has not survived them
            rows = [row for row in rows if row.runs]
        confirmations = list(confirm(engine, rows)) if engine else []
    if as_json:
        print_json({"format": 1, "correct_runs": correct, "faults": rows, "confirmations": confirmations})
    else:
        lines = [*_table(rows), "", *_summary(correct, rows)]
        say("\n".join([*lines, *(_confirmed(backend, confirmations) if backend else ())]))
    survivors = not all(row.caught for row in rows) or any(c.caught is False for c in confirmations)
    if survivors or any(run.stage for run in correct):
        sys.exit(1)
    sys.exit(3 if backend and not any(c.caught for c in confirmations) else 0)


def _table(rows: list[FaultSummary]) -> Iterator[str]:
    line = "{:32} {:>9} {:>9} {:9} {:>12} {:>5}  {}".format
    yield line("fault", "caught", "score", "stage", "assert_close", "5e-5", "clearest cases")
    for row in rows:
        best = (f"{row.caught[0].score:.2g}", row.caught[0].stage) if row.caught else ("", "SURVIVED")
        cases = ", ".join(run.case for run in row.caught[:2])
        yield line(row.fault, f"{len(row.caught)}/{row.runs}", *best, *row.fixed_catches.values(), cases)


def _summary(correct: list[PlantedRun], rows: list[FaultSummary]) -> Iterator[str]:
    def tally(judge: str, catches: list[int], alarms: int) -> str:
        faults = f"{sum(map(bool, catches))} of {len(rows)} faults"
        runs = f"{sum(catches)} of {sum(row.runs for row in rows)} faulty runs"
        return f"{judge}: catches {faults} and {runs}; rejects {alarms} of {len(correct)} correct runs"

    yield tally("conformance", [len(row.caught) for row in rows], sum(bool(run.stage) for run in correct))
    for name in FIXED_TOLERANCES:
        alarms = sum(name in run.rejected_by for run in correct)
        yield tally(name, [row.fixed_catches[name] for row in rows], alarms)
    if best := [row.caught[0] for row in rows if row.caught]:
        least = min(best, key=lambda run: run.score)
        yield f"weakest margin: {least.fault} scores {least.score:.3g} on {least.case}; {LIMIT:g} passes"


def _confirmed(backend: str, confirmations: list[Confirmation]) -> Iterator[str]:
    words = {True: "caught", False: "SURVIVED", None: "not tried"}
    yield f"\non {backend}:"
    yield from (f"{c.fault:32} {words[c.caught]}: {c.detail}" for c in confirmations)
    counts = Counter(c.caught for c in confirmations)
    yield f"\n{backend}: " + ", ".join(f"{counts[caught]} {word.lower()}" for caught, word in words.items())
