"""`conformance weights`. Click names each parameter as the function behind it does."""

from typing import Any

import click

import conformance
from conformance.cli.output import finish, json_option

select_option = click.option(
    "--select", metavar="KEY", multiple=True, help="Check only this key of a checkpoint, or this glob."
)


@click.group()
def weights() -> None:
    """Check that weights changed, or that a sync arrived.

    Takes safetensors, PyTorch, NumPy, MegEngine, Orbax, Flax, Keras and GGUF files, and their folders.
    Exits 0 if the check holds, 1 if it fails, 2 on bad input and 3 if there is no evidence either way.
    """


@weights.command()
@click.argument("before")
@click.argument("after")
@click.option("--frozen", metavar="GLOB", multiple=True, help="Tensors that must not move.")
@click.option("--buffers", metavar="GLOB", multiple=True, help="Tensors that may move or not.")
@select_option
@json_option
def changed(as_json: bool, **arguments: Any) -> None:
    """Did training move every tensor that it should, and no other?"""
    finish(conformance.verify_changed(**arguments), as_json)


@weights.command()
@click.argument("source")
@click.argument("target")
@click.option("--previous", metavar="OLD_TARGET", help="The target before the sync; tells stale from wrong.")
@click.option("--map", metavar="FILE", help="TOML of renames, transposes, splits and fusions.")
@select_option
@json_option
def synced(as_json: bool, **arguments: Any) -> None:
    """Is TARGET exactly SOURCE, cast or quantised?"""
    finish(conformance.verify_synced(**arguments), as_json)


@weights.command()
@click.argument("copies", nargs=-1, required=True)
@select_option
@json_option
def replicas(as_json: bool, copies: tuple[str, ...], select: tuple[str, ...]) -> None:
    """Do all COPIES of a model have the same bits?"""
    finish(conformance.verify_replicas(*copies, select=select), as_json)
