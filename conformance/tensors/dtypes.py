"""What the checks need to know about dtypes, bf16 and fp8 included."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from conformance.tensors.tensor import Array

Dtype = np.dtype[Any]
BFLOAT16: Dtype = np.dtype(ml_dtypes.bfloat16)
FLOAT8_E4M3: Dtype = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT16: Dtype = np.dtype(np.float16)
FLOAT32: Dtype = np.dtype(np.float32)

_NARROW = [getattr(ml_dtypes, name) for name in dir(ml_dtypes) if name.startswith(("bfloat", "float8_"))]
_NAMED: dict[str, Dtype] = {dtype.name: dtype for dtype in map(np.dtype, [*"?bhilqBHILQefdFD", *_NARROW])}


def named(name: str) -> Dtype | None:
    return _NAMED.get(name)


@cache
def is_supported(dtype: Dtype) -> bool:
    return dtype.name in _NAMED


def is_integer(dtype: Dtype) -> bool:
    """Booleans count."""
    return dtype.kind in "biu"


def limits(dtype: Dtype) -> Any:
    """NumPy's `finfo`, for bf16 and fp8 too."""
    finfo: Any = ml_dtypes.finfo  # it has no annotations
    return finfo(dtype)


def precision(dtype: Dtype) -> int:
    """Bits of significand."""
    return 8 * dtype.itemsize if is_integer(dtype) else int(limits(dtype).nmant) + 1


def bits(values: Array) -> Array:
    """A view that compares bit for bit: NaN equals itself, and -0 differs from 0."""
    width = values.dtype.itemsize
    return values.view(f"u{width}" if width <= 8 else f"V{width}")


def all_finite(values: Array) -> bool:
    if is_integer(values.dtype) or not values.size:
        return True
    if values.dtype in (BFLOAT16, FLOAT16):
        # np.isfinite has no vector loop for these. Read as integers, the largest signed value is
        # the largest positive number, and the largest unsigned one the most negative.
        infinity = 0x7F80 if values.dtype == BFLOAT16 else 0x7C00
        return bool(values.view(np.int16).max() < infinity and bits(values).max() < 0x8000 + infinity)
    return bool(np.isfinite(values).all())
