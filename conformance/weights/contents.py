"""What every source of weights is opened into, and how messages speak of one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from conformance.errors import InputError
from conformance.weights.digests import Entry

Entries = dict[str, Entry]
Role = Literal["trainable", "frozen", "buffer"]


@dataclass(frozen=True)
class Weights:
    tensors: Entries
    roles: dict[str, Role] = field(default_factory=dict)  # where the source says; most files do not
    notes: tuple[str, ...] = ()  # what the source holds besides, so that nothing is left out in silence


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few names, for a message."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Puts a file's name on errors from code that does not know it."""
    try:
        yield
    except InputError as error:
        message = " ".join(str(error).splitlines())
        raise InputError(message if message.startswith(str(file)) else f"{file}: {message}") from None
