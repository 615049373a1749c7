"""The one exception that means "your input is wrong", and help with its wording."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input, a missing framework or a missing device. The command prints it and exits 2."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    if close:
        return InputError(f"unknown {kind} {name!r}; did you mean {close[0]!r}?")
    listed = ", ".join(choices[:12]) + (", ..." if len(choices) > 12 else "")
    return InputError(f"unknown {kind} {name!r}; choose from {listed}")
