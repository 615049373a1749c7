"""Compares a target tensor with what it should be and with what it was, bit for bit, in one pass."""

from dataclasses import dataclass

import numpy as np

from conformance.tensors.digests import BLOCK, Entry, digest
from conformance.tensors.dtypes import all_finite, bits
from conformance.tensors.tensor import Array, LazyTensor


@dataclass
class Mismatch:
    count: int  # of elements, or of blocks where a digest takes part
    unit: str
    differing: int = 0
    stale: int = 0  # of the differing: those that still hold the previous value
    updated: int = 0  # of the rest: those that the sync had to change
    first_block: int = 0  # the first that differs
    nans: int = 0  # in the target
    infinities: int = 0


def compare(expected: Entry, target: Entry, previous: Entry | None) -> Mismatch:
    """All three have one shape and one dtype."""
    if (
        isinstance(expected, LazyTensor)
        and isinstance(target, LazyTensor)
        and isinstance(previous, LazyTensor | None)
    ):
        return _compare(expected, target, previous)
    # A digest's hashes compare as elements do.
    actual = digest(target)
    found = Mismatch(actual.hashes.size, "blocks", nans=actual.nans, infinities=actual.infinities)
    old = None if previous is None else digest(previous).hashes.load()
    found.first_block = _count(found, digest(expected).hashes.load(), actual.hashes.load(), old) or 0
    return found


def _compare(expected: LazyTensor, target: LazyTensor, previous: LazyTensor | None) -> Mismatch:
    found = Mismatch(target.size, "elements")
    for start, stop in target.spans():
        actual = target.read(start, stop)
        old = None if previous is None else bits(previous.read(start, stop))
        first = _count(found, bits(expected.read(start, stop)), bits(actual), old)
        if first is not None:
            found.first_block = (start + first) // BLOCK
        if not all_finite(actual):
            found.nans += int(np.count_nonzero(np.isnan(actual)))
            found.infinities += int(np.count_nonzero(np.isinf(actual)))
    return found


def _count(found: Mismatch, expected: Array, actual: Array, old: Array | None) -> int | None:
    """Adds one chunk. Returns the position of the tensor's first difference, if it is here."""
    differs = expected != actual
    differing = int(np.count_nonzero(differs))
    found.differing += differing
    if old is not None and differing:
        kept = actual == old
        found.stale += int(np.count_nonzero(differs & kept))
        found.updated += int(np.count_nonzero(~(differs | kept)))
    elif old is not None:
        found.updated += int(np.count_nonzero(actual != old))
    return int(differs.argmax()) if 0 < differing == found.differing else None
