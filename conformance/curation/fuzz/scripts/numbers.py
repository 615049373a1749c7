"""Arrays as source: literals of the fewest digits, or entries of a file."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.spec import Array, Arrays

_ALWAYS_LITERAL = 4


@dataclass
class Numbers:
    in_file: bool
    count: int = 0
    filed: Arrays = field(default_factory=dict)

    def source(self, name: str, x: Array, within: Array | None = None) -> str:
        """What gives the very bits of `x` once it is cast to its dtype, or else comes `within` so much."""
        self.count += x.size
        if self.in_file and x.size > _ALWAYS_LITERAL:
            assert name not in self.filed, name
            # NumPy's files cannot name bfloat16, which float32 holds exactly.
            self.filed[name] = np.array(x, np.float32 if x.dtype.name == "bfloat16" else x.dtype, order="C")
            return f'data["{name}"]'
        if x.dtype.kind in "biu":
            return str(x.tolist())
        gaps = np.broadcast_to(0 if within is None else within, x.shape)
        texts = [_shortest(float(value), x.dtype, gap) for value, gap in zip(x.flat, gaps.flat, strict=True)]
        return str(np.reshape(texts, x.shape).tolist()).replace("'", "")


def _shortest(value: float, dtype: np.dtype[Any], gap: float) -> str:
    if not math.isfinite(value):
        return str(value).replace("inf", "np.inf").replace("nan", "np.nan")
    # Libraries disagree on whether a literal passes through float32 on its way to 16 bits.
    ways: list[Callable[[float], Any]] = [float, np.float32] if dtype.itemsize < 4 else [float]
    with np.errstate(over="ignore"):
        for digits in range(1, 17):
            short = float(f"{value:.{digits}g}")
            if all(abs(float(np.array(way(short)).astype(dtype)) - value) <= gap for way in ways):
                return repr(short)
    return repr(value)
