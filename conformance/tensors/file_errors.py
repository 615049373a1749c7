"""Says which file an error is about."""

from collections.abc import Iterator
from contextlib import contextmanager

from conformance.errors import InputError


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Puts a file's name on errors from code that does not know it."""
    try:
        yield
    except InputError as error:
        message = " ".join(str(error).splitlines())
        raise InputError(message if message.startswith(str(file)) else f"{file}: {message}") from None
