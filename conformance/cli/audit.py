"""`conformance audit`."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import click

from conformance.cli.output import cases_option, json_option, print_json, progress, say, select_option
from conformance.curation.audit import Confirmation, FaultSummary, auditable, confirm, matrix
from conformance.curation.fault_matrix import FIXED_TOLERANCES, PlantedRun
from conformance.errors import InputError
from conformance.results.finding import LIMIT
from conformance.runner.case_files import load_cases
from conformance.runner.engine import Engine


@click.command()
@click.argument("backend", required=False)
@select_option
@cases_option
@json_option
def audit(backend: str | None, expression: str | None, file: Path | None, as_json: bool) -> None:
    """Plant every fault in every case on numpy, and confirm each on BACKEND."""
    among = load_cases(file)
    selected = among.select(expression)
    if not (cases := auditable(selected)):
        raise InputError("the audit runs on numpy, which supports none of the selected cases")
    left_out = sorted({case.name for case in selected} - {case.name for case in cases})
    with (
        Engine(backend, cases=among) if backend else nullcontext() as engine,
        progress("audit", len(cases) + 1 + bool(backend)) as (tick, doing),
    ):
        correct, rows = matrix(cases, tick, doing)
        # A fault that some of the cases never meet has not survived them.
        unmet = [row.fault for row in rows if not row.runs] if expression or file else []
        rows, confirmations = [row for row in rows if row.fault not in unmet], []
        if engine:
            doing(f"confirming on {backend}")
            confirmations = list(confirm(engine, among.cases, rows))
            tick()
    if as_json:
        found = {"correct_runs": correct, "faults": rows, "confirmations": confirmations}
        print_json({"format": 1, **found, "unmet_faults": unmet, "left_out_cases": left_out})
    else:
        lines = [*_table(rows), "", *_summary(correct, rows), *(_gaps(rows, unmet, left_out) if file else ())]
        say("\n".join([*lines, *(_confirmed(backend, confirmations) if backend else ())]))
    # Only the shared cases claim to catch every fault. For a user's own, the survivors are the answer.
    survivors = not (file or all(row.caught for row in rows)) or any(c.caught is False for c in confirmations)
    if survivors or any(run.stage for run in correct):
        sys.exit(1)
    shown = [c.caught for c in confirmations] if backend else [bool(row.caught) for row in rows]
    sys.exit(0 if any(shown) else 3)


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
    yield from (f"the correct run of {run.case} fails at stage {run.stage}" for run in correct if run.stage)
    for name in FIXED_TOLERANCES:
        alarms = sum(name in run.rejected_by for run in correct)
        yield tally(name, [row.fixed_catches[name] for row in rows], alarms)
    if best := [row.caught[0] for row in rows if row.caught]:
        least = min(best, key=lambda run: run.score)
        yield f"weakest margin: {least.fault} scores {least.score:.3g} on {least.case}; {LIMIT:g} passes"
    unnamed = [row.fault for row in rows if row.caught and not row.named]
    count = sum(row.named for row in rows)
    share = f"{count} of {len(rows)} faults ({100 * count // max(len(rows), 1)}%)"
    yield f"diagnosis: names {share}" + (f"; caught but not named: {', '.join(unnamed)}" if unnamed else "")


def _gaps(rows: list[FaultSummary], unmet: list[str], left_out: list[str]) -> Iterator[str]:
    gaps = {
        "faults that change these cases too little to be caught": [x.fault for x in rows if not x.caught],
        "faults that change nothing in these cases": unmet,
        "cases that were not audited, since numpy cannot run them": left_out,
    }
    for what, names in gaps.items():
        if names:
            yield f"\n{what} ({len(names)}):"
            yield textwrap.indent(textwrap.fill(", ".join(names), 108, break_on_hyphens=False), "  ")


def _confirmed(backend: str, confirmations: list[Confirmation]) -> Iterator[str]:
    words = {True: "caught", False: "SURVIVED", None: "not tried"}
    yield f"\non {backend}:"
    yield from (f"{c.fault:32} {words[c.caught]}: {c.detail}" for c in confirmations)
    counts = Counter(c.caught for c in confirmations)
    yield f"\n{backend}: " + ", ".join(f"{counts[caught]} {word.lower()}" for caught, word in words.items())
