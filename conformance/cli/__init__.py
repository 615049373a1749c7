"""The `conformance` command. Commands import their work when they run, so that --help stays quick."""

import io
import os
import sys

import click

from conformance.cli.audit import audit
from conformance.cli.compare import compare
from conformance.cli.diff import diff
from conformance.cli.listing import list_
from conformance.cli.new_adapter import new_adapter
from conformance.cli.output import say
from conformance.cli.references import references
from conformance.cli.report import report
from conformance.cli.run import run
from conformance.cli.weights import weights
from conformance.errors import InputError


class _Commands(click.Group):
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


@click.group(
    cls=_Commands, commands=[run, list_, report, diff, audit, references, new_adapter, weights, compare]
)
@click.version_option(package_name="train-conformance")
def main() -> None:
    """Is this training step right?"""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every encoding has ± and √
    # The oracle's matrices are tiny: threads would only fight the worker for the cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
