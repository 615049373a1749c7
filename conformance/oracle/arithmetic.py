"""The array library and precision that the formulas run in."""

from typing import Any

import array_api_compat.numpy
import numpy as np

from conformance.spec import Array

# An array of the library. Its first axis runs over the members of an ensemble, and has length 1
# for a value that all share.
Value = Any


class Arithmetic:
    """Plain arithmetic. The methods that return their argument are where the judge adds noise."""

    products: str | None = None  # the format of float32 products, where the device's settings narrow them
    has_16_bits = False  # whether the noise stands for a 16-bit format

    def __init__(self, xp: Any = array_api_compat.numpy, dtype: str = "float64") -> None:
        self.xp = xp
        self._dtype = dtype

    def value(self, array: Array | float) -> Value:
        if isinstance(array, float):
            host = np.array((array,), self._dtype)
        else:
            host = np.asarray(array)[np.newaxis]
            host = host if host.dtype.kind == "b" else host.astype(self._dtype)
        return host if self.xp is array_api_compat.numpy else self.xp.asarray(host)

    def rounded(self, value: Value, terms: int, narrowed_to: str | None = None) -> Value:
        """An operation's output or input, which is a sum of `terms` terms, or 0 if it is no sum."""
        return value

    def cancelled(self, total: Value, magnitude: Value) -> Value:
        """A sum whose terms, of this summed magnitude, may cancel to nothing."""
        return total

    def accumulated(self, total: Value, terms: int) -> Value:
        """A sum of terms of one sign, so that its error is in proportion to it, however small it is."""
        return total

    def of_squares(self, total: Value, roots: Value) -> Value:
        """Sums of the squares of `roots`, over the axes that `total` lacks. Some terms may be equal."""
        return total

    def added_in_parts(self, total: Value, terms: int) -> Value:
        """The sums of a matrix product. A GPU splits long ones, and may add the parts in 16 bits."""
        return total

    def added_one_by_one(self, total: Value, terms: Value, counts: Array) -> Value:
        """Sums of `terms` along their second-last axis, which a kernel may keep in its output's format."""
        return total

    def matmul(self, a: Value, b: Value) -> Value:
        return a @ b

    def tipped(self, gradient: Value, candidates: Value, peak: Value) -> Value:
        """What reaches the candidates that lose to a maximum: nothing, unless rounding ties them."""
        return self.xp.zeros_like(candidates)

    def in_accumulator(self, value: Value) -> Value:
        """A value inside a kernel, which is never narrower than float32."""
        return value

    def off_by(self, value: Value, sigma: Value) -> Value:
        """A value whose typical error the formula knows."""
        return value

    def intermediate(self, value: Value) -> Value:
        """The result of one elementary operation."""
        return value

    def for_update(self) -> "Arithmetic":
        """The arithmetic of the optimizer."""
        return self


def to_numpy(value: Value) -> Array:
    return value if isinstance(value, np.ndarray) else np.from_dlpack(value)
