"""Keeps names and messages short."""

import re
from collections.abc import Iterable, Sequence

from conformance.errors import printable


def clipped(text: str, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else text[: length - 1] + "…"


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few names, for a message."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def without_numbers(text: str) -> str:
    """So that messages that quote other shapes or addresses read alike."""
    return re.sub(r"\b(0x[\da-f]+|\d+([.,] ?\d+)*)\b", "N", text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def non_finite(nans: int, infinities: int) -> str:
    return f"{nans:,} NaN and {infinities:,} infinite"
