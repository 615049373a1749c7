"""How a library would save a live model, or merge its adapters."""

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


class LowRank(NamedTuple):
    """What the tensors of a LoRA adapter do not say."""

    scale: float  # 0 if a merge would add nothing: it is switched off, or merged already
    is_active: bool
    is_transposed: bool  # its layer's weight is [in, out]
    roundoff: float  # of the factors in a product, where the device narrows them


def ready_made(tensors: Entries) -> tuple[Conversion, ...]:
    """For what the library has computed from the whole model, as PEFT does a prompt."""
    return (Conversion((), lambda _: tensors, tuple(tensors)),) if tensors else ()
