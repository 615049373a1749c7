"""What the correct algorithms of accelerators add to the rounding of a plain sum, in any framework.

They are allowed for on every device, since a recording's spread also judges a candidate on another.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.tensors.tensor import Array

TRUNCATION = 0.5  # roundoffs by which a product's operands lean one way, as a tensor core cuts digits off
SPLIT_FROM = 256  # terms; a shorter sum has too few parts to matter
_WINOGRAD_TERMS: dict[tuple[int, ...], int] = {(3, 3): 128, (5, 5): 1024}  # by kernel
_PART, _MOST_PARTS = 64, 32
_SAMPLE = 64


def winograd_terms(kernel: Sequence[int], strides: Sequence[int]) -> int:
    """Its transforms round as so many more terms would. FFT needs none. A dilation counts as a stride."""
    return _WINOGRAD_TERMS.get(tuple(kernel), 0) if set(strides) == {1} else 0


def sampled(left: Any, right: Any) -> tuple[Any, Any]:
    """Some rows and columns of two stacks of matrices."""

    def some(count: int, most: int) -> slice:
        return slice(None, None, math.ceil(count / most) | 1)

    stacks = some(len(left), 4)
    return left[stacks, some(left.shape[1], _SAMPLE)], right[stacks, :, some(right.shape[2], _SAMPLE)]


def split_error(left: Array, right: Array, typical: float) -> float:
    """In roundoffs of the product's `typical` size, if the parts of its sums are added up in 16 bits.

    Each running total is rounded. Those are far larger than the result where the parts cancel.
    """
    count = min(left.shape[-1] // _PART, _MOST_PARTS)
    parts = zip(np.array_split(left, count, -1), np.array_split(right, count, -2), strict=True)
    with np.errstate(all="ignore"):
        totals = np.cumsum([x.astype(np.float64) @ y.astype(np.float64) for x, y in parts], axis=0)
        error = float(np.sqrt(np.square(totals).sum(0).mean()) / 8 / typical)
    return error if math.isfinite(error) else 0.0
