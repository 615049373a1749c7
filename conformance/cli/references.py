"""`conformance references`."""

import sys

import click

from conformance.cli.output import progress, select_option
from conformance.errors import InputError


@click.group()
def references() -> None:
    """Check or rewrite the stored references."""


@references.command()
@select_option
def check(expression: str | None) -> None:
    """Check that each case has a whole, current reference that the oracle still reproduces."""
    from conformance.cases import select
    from conformance.runner import curate
    from conformance.runner.references import References

    cases = select(expression)
    with progress("references", len(cases)) as tick:
        problems = list(curate.check(cases, References(), tick))
    click.echo("\n".join(problems) or f"{len(cases)} references are whole, current and reproduced")
    sys.exit(bool(problems))


@references.command()
@select_option
def update(expression: str | None) -> None:
    """Rewrite references from the oracle, if PyTorch and JAX agree with it in float64."""
    from conformance.cases import select
    from conformance.runner import curate
    from conformance.runner.references import References

    cases, stored = select(expression), References()
    try:
        with progress("witnesses", len(cases) * len(curate.WITNESSES)) as tick:
            moved = curate.update(cases, stored, tick)
    except curate.Refused as objections:
        click.echo(f"{objections}\n\nNo reference was written.")
        sys.exit(1)
    except OSError as error:
        raise InputError(
            f"cannot write to {stored.folder}: {error.strerror}; the old references stand"
        ) from None
    click.echo("\n".join([*moved, f"{len(cases)} references witnessed, {len(moved)} changed"]))
