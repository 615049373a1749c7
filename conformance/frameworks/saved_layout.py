"""How a library would save a live model."""

from collections.abc import Callable
from typing import NamedTuple

from conformance.tensors.digests import Entries


class Conversion(NamedTuple):
    """Tensors that a library rearranges when it saves them."""

    inputs: tuple[str, ...]
    outputs: Callable[[Entries], Entries]
    saved: tuple[str, ...]


class SavedLayout(NamedTuple):
    """How a library saves a live model."""

    renames: dict[str, str]  # from the saved name to the live one
    unsaved: frozenset[str] = frozenset()
    conversions: tuple[Conversion, ...] = ()
    adapter: str = ""  # if it is the layout of one of PEFT's adapters alone


def ready_made(tensors: Entries) -> tuple[Conversion, ...]:
    """For what the library has computed from the whole model, as PEFT does a prompt."""
    return (Conversion((), lambda _: tensors, tuple(tensors)),) if tensors else ()
