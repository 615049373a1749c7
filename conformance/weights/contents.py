"""What every source of weights is opened into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from conformance.weights.digests import Entry

Role = Literal["trainable", "frozen", "buffer"]


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Entry]
    roles: dict[str, Role] = field(default_factory=dict)  # where the source says; most files do not
    notes: tuple[str, ...] = ()  # what the source holds besides, so that nothing is left out in silence


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few names, for a message."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")
