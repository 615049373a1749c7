"""The one exception that means "your input is wrong", and help with its wording."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input, a missing framework or a missing device. The command prints it and exits 2."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


def printable(text: str) -> str:
    """On one line, with whatever could steer a terminal or break XML spelt out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = sorted(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return InputError(f"unknown {kind} {name!r}; did you mean {by_lower_case[close[0]]!r}?")
    listed = ", ".join(choices[:12]) + (", ..." if len(choices) > 12 else "")
    return InputError(f"unknown {kind} {name!r}; choose from {listed}")


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Puts a file's name on errors from code that does not know it."""
    try:
        yield
    except InputError as error:
        message = " ".join(str(error).splitlines())
        raise InputError(message if message.startswith(str(file)) else f"{file}: {message}") from None


def require_arguments(name: str, function: Callable[..., object], *arguments: str) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise InputError(f"cannot call {name}({', '.join(arguments)}): {error}") from None
    except ValueError:  # a function written in C need not tell its arguments
        pass
