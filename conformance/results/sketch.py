"""A few numbers per result, from which a report can tell how far apart two backends' steps are.

A sketch adds a vector's elements, with fixed random signs, into buckets (a count sketch). That is linear, so
the distance between two sketches estimates the distance between the vectors, with a standard deviation of at
most an eighth of it, down to float64 rounding. Equal vectors give exactly 0.
"""

import hashlib
import math

import numpy as np
from msgspec import Struct

from conformance.spec import Arrays

_BUCKETS = 32


class Sketch(Struct, frozen=True):
    norm: float  # exact
    buckets: tuple[float, ...]

    def distance(self, other: "Sketch") -> float:
        """The L2 distance, relative to the larger norm."""
        return math.dist(self.buckets, other.buckets) / (max(self.norm, other.norm) or 1)


class FirstStep(Struct, frozen=True, kw_only=True):
    """The one step that all backends take from the same state. None is hidden, malformed or not finite."""

    loss: float | None
    gradient: Sketch | None
    update: Sketch | None


@np.errstate(all="ignore")
def sketch(tensors: Arrays, origin: Arrays) -> Sketch | None:
    """Of all tensors together, each less its origin."""
    if any(name not in tensors or tensors[name].shape != x.shape for name, x in origin.items()):
        return None
    vector = np.concatenate(
        [np.subtract(tensors[name], origin[name], dtype=np.float64).ravel() for name in sorted(origin)]
    )
    norm = float(np.linalg.norm(vector))
    if not math.isfinite(norm):
        return None
    draws = np.frombuffer(hashlib.shake_128(b"sketch").digest(vector.size), np.uint8)
    buckets = np.bincount(draws % _BUCKETS, np.where(draws < 128, vector, -vector), _BUCKETS)
    return Sketch(norm, tuple(buckets.tolist()))
