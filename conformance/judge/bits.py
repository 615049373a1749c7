"""Judges a tensor that has no spread: bit for bit, in one pass over its chunks or its digest."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conformance.results.finding import Finding, Place
from conformance.tensors.digests import BLOCK, Entry, digest
from conformance.tensors.dtypes import all_finite, bits
from conformance.tensors.tensor import STRIDE, Array, LazyTensor


class Exact(NamedTuple):
    """No spread at all. What the tensor held before, if that is known, tells stale from wrong."""

    before: Entry | None = None


@dataclass
class ByBits:
    at: Place
    count: int  # of elements, or of blocks where a digest takes part
    unit: str
    differing: int = 0
    stale: int = 0  # of the differing: those that still hold what they held before
    updated: int = 0  # of the rest: those that had to change
    first_block: int = 0  # the first that differs
    nans: int = 0  # among the observed
    infinities: int = 0

    @property
    def ok(self) -> bool:
        return not self.differing

    def finding(self) -> Finding:
        message = "" if self.ok else f"{self.differing:,} of {self.count:,} {self.unit} differ"
        share = self.differing / self.count
        return Finding(stage=self.at.stage, tensor=self.at.tensor, ok=self.ok, message=message, share=share)


def by_bits(observed: Entry, expected: Entry, spread: Exact, at: Place) -> ByBits:
    """All three tensors have one shape and one dtype."""
    before = spread.before
    if (
        isinstance(observed, LazyTensor)
        and isinstance(expected, LazyTensor)
        and isinstance(before, LazyTensor | None)
    ):
        return _by_chunk(observed, expected, before, at)
    # A digest's hashes compare as elements do.
    actual = digest(observed)
    found = ByBits(at, actual.hashes.size, "blocks", nans=actual.nans, infinities=actual.infinities)
    old = None if before is None else digest(before).hashes.load()
    found.first_block = _count(found, digest(expected).hashes.load(), actual.hashes.load(), old) or 0
    return found


def _by_chunk(observed: LazyTensor, expected: LazyTensor, before: LazyTensor | None, at: Place) -> ByBits:
    found = ByBits(at, observed.size, "elements")
    for start, stop in observed.spans(STRIDE):
        actual = observed.read(start, stop)
        old = None if before is None else bits(before.read(start, stop))
        first = _count(found, bits(expected.read(start, stop)), bits(actual), old)
        if first is not None:
            found.first_block = (start + first) // BLOCK
        if not all_finite(actual):
            found.nans += int(np.count_nonzero(np.isnan(actual)))
            found.infinities += int(np.count_nonzero(np.isinf(actual)))
    return found


def _count(found: ByBits, expected: Array, actual: Array, old: Array | None) -> int | None:
    """Adds one chunk. Returns the position of the tensor's first difference, if it is here."""
    if old is None and _is_equal(expected, actual):
        return None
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


def _is_equal(first: Array, second: Array) -> bool:
    """Eight bytes at a time, where they divide so."""
    if first.nbytes % 8 == 0:
        first, second = (np.ascontiguousarray(each).view(np.uint64) for each in (first, second))
    return bool(np.array_equal(first, second))
