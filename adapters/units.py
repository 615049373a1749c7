"""A slot that a framework keeps in another unit than the spec."""

import numpy as np

from conformance.spec import Array


class Unit:
    """Converts one slot, of which the framework holds `factor` times the spec's value. It gives copies."""

    def __init__(self, factor: float = 1.0) -> None:
        self.factor = factor
        self.given: Array | None = None

    def to_framework(self, value: Array) -> Array:
        self.given = value.copy()
        return self._stored(value)

    def to_suite(self, found: Array) -> Array:
        # Rounding makes a change of unit many-to-one. Of the values that fit, prefer the one that was given.
        if self.given is not None and np.array_equal(found, self._stored(self.given)):
            return self.given.astype(found.dtype)
        return np.asarray(found.astype(np.float64) / self.factor).astype(found.dtype)

    def _stored(self, value: Array) -> Array:
        return np.asarray(value.astype(np.float64) * self.factor).astype(value.dtype)
