"""`conformance check`"""

import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import click

import conformance
from conformance.cli.output import finish, json_option, say
from conformance.errors import InputError
from conformance.runner.python_file import definitions

_NEEDED = ("build", "step", "batches")


@click.command()
@click.argument("file", type=Path)
@json_option
def check(file: Path, as_json: bool) -> None:
    """Check the training step that FILE defines.

    FILE is Python that defines build, step and batches, and may define settings and deliberate: the arguments
    of conformance.verify_step. Exits 0 if the step is right, 1 if it is wrong, 2 on bad input and 3 if the
    checks cannot decide.
    """
    sys.path.insert(0, str(file.absolute().parent))  # as `python FILE` does
    # The step's own prints are no part of the result, and our arguments are none of the file's.
    with redirect_stdout(sys.stderr), patch.object(sys, "argv", [str(file)]):
        found = definitions(file)
        if missing := [name for name in _NEEDED if name not in found]:
            raise InputError(f"{file} does not define {' or '.join(missing)}")
        arguments = {name: found[name] for name in (*_NEEDED, "settings", "deliberate") if name in found}
        try:
            result = conformance.verify_step(**arguments)
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # exit status 1 would say that the step was judged
            say(traceback.format_exc(), err=True)
            raise InputError(f"{file}: the step does not run: {type(error).__name__}: {error}") from error
    finish(result, as_json)
