"""The experts within a fused tensor, which moves as a whole even if one of them is dead."""

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod

from conformance.results.text import some
from conformance.tensors import views
from conformance.tensors.digests import BLOCK, Digest, Entries, Entry

_MIXTURE = re.compile(
    r"(?<![a-z])(?<!shared_)(experts|moe|input_linear|output_linear)(?![a-rt-z])", re.IGNORECASE
)
_END_TO_END = re.compile(r"\.experts\.mlp\.\w+$")  # in one matrix, as DBRX has them
_NUMBERED = re.compile(r"experts?[._/]\d+[./]|\[\d+\]$")


def is_expert(name: str) -> bool:
    """Whether the name is that of one expert's tensor, stored apart or cut from a fused one."""
    return bool(_NUMBERED.search(name))


def experts_of(name: str, old: Entry | None, new: Entry | None) -> dict[str, tuple[Entry, Entry]]:
    """Each before and after, under a name such as `experts.down_proj[3]`. None for another kind of tensor."""
    if old is None or new is None or old.shape != new.shape or not _is_fused(name, new):
        return {}
    if isinstance(new, Digest) or (isinstance(old, Digest) and prod(old.shape[1:]) % BLOCK):
        return {}  # a digest has no counts for each expert, and its blocks may straddle two
    return {f"{name}[{index}]": (_expert(old, index), _expert(new, index)) for index in range(new.shape[0])}


def hidden_experts(whole: Entries) -> Iterator[str]:
    if names := [name for name, tensor in whole.items() if _is_fused(name, tensor)]:
        yield f"each expert of {some(names)}, as the digests do not tell them apart"
    if names := [name for name, x in whole.items() if len(x.shape) == 2 and _END_TO_END.search(name)]:
        yield f"each expert of {some(names)}, as nothing says where one ends"


def _is_fused(name: str, tensor: Entry) -> bool:
    return len(tensor.shape) == 3 and tensor.size > 0 and bool(_MIXTURE.search(name)) and not is_expert(name)


def _expert(tensor: Entry, index: int) -> Entry:
    shape = tensor.shape[1:]
    if not isinstance(tensor, Digest):
        return views.run_of(tensor, index * prod(shape), shape)
    blocks = prod(shape) // BLOCK
    return replace(tensor, shape=shape, hashes=views.run_of(tensor.hashes, index * blocks, (blocks,)))
