"""Reads a definition from a user's Python file."""

import itertools
import sys
import textwrap
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.errors import InputError

_numbers = itertools.count()


def defined_in(file: Path, name: str) -> Any:
    """None if the file does not define that name."""
    return definitions(file).get(name)


def definitions(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise InputError(f"{file}: no such file")
    if (folder := str(file.resolve().parent)) not in sys.path:  # last, so that a torch.py there hides nothing
        sys.path.append(folder)
    # torch.compile imports the module of each function that it traces, so this one has to stay.
    module = ModuleType(f"_conformance_file_{next(_numbers)}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
        return vars(module)
    except InputError as error:
        raise InputError(f"{file}: {error}{_line(file, error)}") from error
    except (Exception, SystemExit) as error:  # or `sys.exit(0)` would pass with nothing run
        raise InputError(
            f"{file} does not load: {type(error).__name__}: {error}{_line(file, error)}{_hidden(file, error)}"
        ) from error


def _hidden(file: Path, error: BaseException) -> str:
    name = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    beside, loaded = file.resolve().parent / f"{name}.py", sys.modules.get(name)
    if loaded and beside.exists() and getattr(loaded, "__file__", None) != str(beside):
        return f"; an installed module hides the {beside.name} beside it, so rename that"
    return ""


def _line(file: Path, error: BaseException) -> str:
    """The innermost of the file's own lines that led to the error."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f" (line {own[-1].lineno}: {textwrap.shorten(own[-1].line or '', 100)})" if own else ""
