"""`conformance references`."""

import sys
from collections import Counter
from pathlib import Path

import click

from conformance.cli.output import cases_option, progress, say, select_option
from conformance.curation.references import (
    WITNESSES,
    Refused,
    check_references,
    installed_witnesses,
    update_references,
)
from conformance.errors import InputError
from conformance.runner.case_files import load_cases


@click.group()
def references() -> None:
    """Check or rewrite the stored references."""


@references.command()
@select_option
@cases_option
def check(expression: str | None, file: Path | None) -> None:
    """Check that each case has a whole, current reference that the oracle still reproduces."""
    among = load_cases(file)
    cases = among.select(expression)
    with progress("references", len(cases)) as (tick, _):
        problems = list(check_references(cases, among, tick))
    say("\n".join(problems) or f"{len(cases)} references are whole, current and reproduced")
    sys.exit(bool(problems))


@references.command()
@select_option
@cases_option
def update(expression: str | None, file: Path | None) -> None:
    """Rewrite references from the oracle, if PyTorch and JAX agree with it in float64."""
    among = load_cases(file)
    cases = among.select(expression)
    witnesses = installed_witnesses() if file else WITNESSES
    try:
        with progress("references", len(cases) * (len(witnesses) + 2)) as (tick, doing):
            moved = update_references(cases, among, tick, witnesses, doing)
    except Refused as objections:
        say(f"{objections}\n\nNo reference was written.")
        sys.exit(1)
    except OSError as error:
        raise InputError(
            f"cannot write to {among.references.folder}: {error.strerror}; the old references stand"
        ) from None
    heard = Counter(name for case in cases for name in among.references.entries[case.name].witnesses)
    witnessed = ", ".join(f"{heard[name]} witnessed by {name}" for name in witnesses)
    summary = f"references: {len(cases)}, of which {len(moved)} changed, {witnessed}"
    absent = (
        f"{case.name}: {name} is no witness: {why}"
        for case in (cases if file else ())
        for name, why in among.references.entries[case.name].absent.items()
    )
    say("\n".join([*moved, *absent, summary]))
