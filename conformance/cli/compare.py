"""`conformance compare`"""

import click

import conformance
from conformance.cli.output import finish, json_option


@click.command()
@click.argument("reference", metavar="REFERENCE_DIR")
@click.argument("candidate", metavar="CANDIDATE_DIR")
@click.option("--map", "map_file", metavar="FILE", help="TOML for the tensors that their values do not pair.")
@json_option
def compare(reference: str, candidate: str, map_file: str | None, as_json: bool) -> None:
    """Check that two recordings take the same training step.

    Takes folders written by conformance.record. Exits 0 if they agree, 1 if they differ, 2 on bad input
    and 3 if the recordings cannot decide.
    """
    finish(conformance.compare(reference, candidate, map=map_file), as_json)
