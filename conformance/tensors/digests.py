"""A tensor reduced to a hash per block: enough to tell where it differs, but not by how much."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass
from math import prod

import numpy as np

from conformance.tensors.dtypes import Dtype, all_finite
from conformance.tensors.quantised import Quantised
from conformance.tensors.tensor import Array, LazyTensor, Shape, from_array

BLOCK = 1 << 16  # elements; part of the snapshot format


@dataclass(frozen=True, eq=False)
class Digest:
    shape: Shape
    dtype: Dtype
    hashes: LazyTensor  # one uint64 per block
    nans: int
    infinities: int
    all_zero: bool
    shard: str = ""
    storage: Hashable = None
    is_quantised: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def key(self) -> bytes:
        """Equal for tensors with the same bits."""
        return self.hashes.load().tobytes()


Entry = LazyTensor | Digest
Entries = dict[str, Entry]


def digest(entry: Entry) -> Digest:
    if isinstance(entry, Digest):
        return entry
    hashes = []
    nans = infinities = 0
    all_zero = True
    for block in entry.chunks(BLOCK):
        hashes.append(hash_block(block))
        all_zero = all_zero and not block.any()
        if not all_finite(block):
            nans += int(np.count_nonzero(np.isnan(block)))
            infinities += int(np.count_nonzero(np.isinf(block)))
    table = from_array(np.array(hashes, np.uint64))
    about = (entry.shard, entry.storage, is_quantised(entry))
    return Digest(entry.shape, entry.dtype, table, nans, infinities, all_zero, *about)


def is_quantised(entry: Entry) -> bool:
    return entry.is_quantised if isinstance(entry, Digest) else isinstance(entry, Quantised)


def hash_block(block: Array) -> int:
    return int.from_bytes(hashlib.sha256(block.view(np.uint8).data).digest()[:8], "little")


def block_hash(entry: Entry, index: int) -> int:
    if isinstance(entry, Digest):
        return int(entry.hashes.read(index, index + 1)[0])
    return hash_block(entry.read(index * BLOCK, min((index + 1) * BLOCK, entry.size)))


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def identical(first: Entry, second: Entry, *, look_first: int = 0) -> bool:
    """Bit for bit, stopping at the first difference. `look_first` is a block where one is likely."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    blocks = (look_first, *range(block_count(first.size))) if first.size else ()
    return all(block_hash(first, index) == block_hash(second, index) for index in blocks)
