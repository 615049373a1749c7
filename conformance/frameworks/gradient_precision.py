"""Tells 16-bit arithmetic by the gradients that it leaves, whatever compiled or wrapped it.

A matrix product in bf16 gives its float32 weights a gradient with no more than bf16's digits.
"""

from collections.abc import Collection

import numpy as np

from conformance.spec.precision import PrecisionName
from conformance.tensors.tensor import Array, LazyTensor

_DIGITS: dict[PrecisionName, int] = {"bf16-autocast": 8, "fp16-autocast": 11}
_HEAD = 1 << 12
_FEWEST = 16


def head_of(gradient: LazyTensor) -> Array:
    return gradient.read(0, min(gradient.size, _HEAD)).astype(np.float64)


def narrow_format(heads: Collection[Array]) -> PrecisionName | None:
    """Of the gradients of one backward pass, since a sum of several has more digits."""
    found = [np.abs(head[np.isfinite(head) & (head != 0)]) for head in heads]
    largest = max((each.max() for each in found if each.size), default=0)
    # What is left of a sum that cancels has few digits too, but is small.
    telling = [each for each in found if each.size >= _FEWEST and each.max() > largest / 1024]
    fitting = (name for name, digits in _DIGITS.items() if any(_has(digits, each) for each in telling))
    return next(fitting, None)


def _has(digits: int, values: Array) -> bool:
    """Whole numbers and other exact values may be as short, but use the last digit at one size only."""
    fractions, exponents = np.frexp(values)
    scaled = np.ldexp(fractions, digits)
    return bool((scaled % 1 == 0).all()) and len(set(exponents[scaled % 2 == 1])) >= 3
