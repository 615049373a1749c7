"""The `conformance` command. A subcommand is imported only when it is named, so that --help stays quick."""

import io
import os
import sys
from importlib import import_module
from typing import Any

import click

from conformance.cli.output import say
from conformance.errors import InputError

# The first line of each one's docstring
_SUMMARIES = {
    "audit": "Plant every fault in every case on numpy, and confirm each on BACKEND.",
    "check": "Check the training step that FILE defines.",
    "compare": "Check that two recordings take the same training step.",
    "diff": "Say what broke, was fixed or drifted between two folders of results.",
    "fuzz": "Judge random training steps on BACKEND, and shrink those that go wrong.",
    "list": "List the cases, the backends or the faults.",
    "new-adapter": "Write the package of a new backend NAME, into the folder conformance-NAME.",
    "references": "Check or rewrite the stored references.",
    "report": "Show results side by side.",
    "run": "Run the shared cases on BACKEND: a name, or a .py file with an adapter or a component.",
    "weights": "Check that weights changed, or that a sync arrived.",
}


def subcommand(name: str) -> click.Command:
    """The real one, which has the name of its module. The group holds only summaries."""
    module = "listing" if name == "list" else name.replace("-", "_")
    command: click.Command = getattr(import_module(f"{__name__}.{module}"), module)
    return command


class _Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[str | None, Any, list[str]]:
        # The oracle's matrices are tiny: threads would only fight the worker for the cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before the subcommand imports NumPy
        name, _, rest = super().resolve_command(ctx, args)
        return name, name and subcommand(name), rest

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click ends quietly
        except (InputError, OSError) as error:  # a full disk is no bug of ours either
            say(f"error: {error}", err=True)
            sys.exit(2)
        except MemoryError:
            say("error: out of memory; this machine needs smaller or fewer cases", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(cls=_Commands, commands=[click.Command(name, help=line) for name, line in _SUMMARIES.items()])
@click.version_option(package_name="train-conformance")
def main() -> None:
    """Is this training step right?"""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every encoding has ± and √
