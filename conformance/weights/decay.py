"""Tells weight decay from training: without a gradient, a step only multiplies each tensor by a constant."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Literal

import ml_dtypes
import numpy as np

from conformance.spec.tensors import Array, Tensor

_GLANCE = 1024  # elements; training nearly always shows in the first few
_STEPS = 1024  # the snapshot's age is unknown, and each step rounds again
# In 16 bits that many roundings explain anything. But elements with the same leading digits round alike.
_BINS = 128
_WITHIN_BIN = 4 / _BINS
_BEYOND_CHANCE = 16  # elements that all move toward zero


def only_decayed(pairs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    """Whether some tensor shrank by a constant factor, and none moved otherwise.

    Each pair is finite, and has one shape and one floating dtype.
    """
    decayed = False
    for old, new in pairs:
        shown = _shown_by(old, new)
        if shown == "training":
            return False
        decayed |= shown == "decay"
    return decayed


def _shown_by(before: Tensor, after: Tensor) -> Literal["training", "decay", "nothing"]:
    if before.size < 2:
        return "nothing"
    finfo: Any = ml_dtypes.finfo  # it has no annotations
    eps, tiny = float(finfo(before.dtype).eps), float(finfo(before.dtype).tiny)
    least, most = np.full(_BINS, np.inf), np.full(_BINS, -np.inf)  # share of its size that an element lost
    smallest, largest = np.inf, 0.0
    count = moved = 0
    for old, new in zip(_values(before), _values(after), strict=True):
        size = np.abs(old)
        if ((np.abs(new) >= size) & (new != old)).any():  # momentum may carry decay past zero, but no further
            return "training"
        clear = size >= tiny / _WITHIN_BIN  # nearer to zero, the decay itself underflows
        size, loss = size[clear], 1 - new[clear] / old[clear]
        bins = (np.frexp(size)[0] * 2 * _BINS).astype(np.intp) - _BINS
        np.minimum.at(least, bins, loss)
        np.maximum.at(most, bins, loss)
        if most.max() - least.min() > _STEPS * eps or (most - least).max() > max(_WITHIN_BIN, 2 * eps):
            return "training"
        smallest, largest = size.min(initial=smallest), size.max(initial=largest)
        count, moved = count + size.size, moved + int(np.count_nonzero(loss))
    if smallest >= largest:  # equal values, such as a new norm's ones, also train in step
        return "nothing"
    in_step = moved >= max(2, count / 2) and most.max() - least.min() <= 2 * eps + most.max() / 4
    return "decay" if in_step or moved >= _BEYOND_CHANCE else "nothing"


def _values(tensor: Tensor) -> Iterator[Array]:
    wide = np.complex128 if tensor.dtype.kind == "c" else np.float64
    first = min(_GLANCE, tensor.size)
    rest = ((max(start, first), stop) for start, stop in tensor.spans() if stop > first)
    return (tensor.read(*span).astype(wide).view(np.float64) for span in chain([(0, first)], rest))
