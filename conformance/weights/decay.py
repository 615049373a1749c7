"""Tells weight decay from training: without a gradient, a step only multiplies each tensor by a constant."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal

import numpy as np

from conformance.tensors.dtypes import limits
from conformance.tensors.tensor import Array, LazyTensor

_GLANCE = 256  # elements; training nearly always shows in the first few
_STEPS = 1024  # the snapshot's age is unknown, and each step rounds again
# In 16 bits that many roundings explain anything. But a product rounds by its significand alone, so
# elements are sorted into bins by that.
_BINS = 128
_WITHIN_BIN = 4 / _BINS
# So many elements do not all move toward zero by chance: anywhere, and as a fair share of a small tensor.
_MANY, _SEVERAL = 16, 6


def only_decayed(pairs: Iterable[tuple[LazyTensor, LazyTensor]]) -> bool:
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


class _Ranges:
    """The least and the most that was seen in each bin."""

    def __init__(self) -> None:
        self.least, self.most = np.full(_BINS, np.inf), np.full(_BINS, -np.inf)

    def add(self, bins: Array, values: Array) -> None:
        np.minimum.at(self.least, bins, values)
        np.maximum.at(self.most, bins, values)

    @property
    def spread(self) -> float:
        return float(self.most.max() - self.least.min())


def _shown_by(before: LazyTensor, after: LazyTensor) -> Literal["training", "decay", "nothing"]:
    if before.size < 2:
        return "nothing"
    eps, tiny = float(limits(before.dtype).eps), float(limits(before.dtype).tiny)
    losses = _Ranges()  # the share of its size that an element lost
    drops = _Ranges()  # of the significand, where the exponent stayed
    smallest, largest = np.inf, 0.0
    count = moved = crossed = 0
    for old, new in zip(_values(before), _values(after), strict=True):
        size = np.abs(old)
        if ((np.abs(new) >= size) & (new != old)).any():  # momentum may carry decay past zero, but no further
            return "training"
        clear = size >= tiny / _WITHIN_BIN  # nearer to zero, the decay itself underflows
        size, loss = size[clear], 1 - new[clear] / old[clear]
        significand = np.frexp(np.nextafter(size, 0))[0]  # a power of two shrinks as the numbers below it do
        bins, stayed = (significand * 2 * _BINS).astype(np.intp) - _BINS, significand * (1 - loss) >= 0.5
        losses.add(bins, loss)
        drops.add(bins[stayed], (significand * loss)[stayed])
        if not _is_rounding(losses, drops, eps):
            return "training"
        smallest, largest = size.min(initial=smallest), size.max(initial=largest)
        count += size.size
        moved += int(np.count_nonzero(loss))
        crossed += int(np.count_nonzero(~stayed))
    if smallest >= largest:  # equal values, such as a new norm's ones, also train in step
        return "nothing"
    # Decay that takes many elements past a power of two is too strong for rounding to hold any back.
    least, most = losses.least.min(), losses.most.max()
    if 4 * crossed >= count and losses.spread > min(2 * (least + eps), abs(1 - most) + 8 * eps):
        return "training"
    in_step = losses.spread <= 2 * eps + most / 4
    return "decay" if moved >= min(_MANY, max(2 if in_step else _SEVERAL, count / 4)) else "nothing"


def _is_rounding(losses: _Ranges, drops: _Ranges, eps: float) -> bool:
    """Whether one factor, rounded at each step, can have left these differences between elements."""
    below = np.maximum.accumulate(drops.most)[:-1]  # a larger significand never drops less than a smaller
    return bool(
        losses.spread <= _STEPS * eps
        and (losses.most - losses.least).max() <= max(_WITHIN_BIN, 2 * eps)
        and (below <= 1.25 * drops.least[1:] + 1.25 * eps).all()  # but for momentum, and a cast of both sides
    )


def _values(tensor: LazyTensor) -> Iterator[Array]:
    wide = np.complex128 if tensor.dtype.kind == "c" else np.float64
    first = min(_GLANCE, tensor.size)
    rest = ((max(start, first), stop) for start, stop in tensor.spans() if stop > first)
    return (tensor.read(*span).astype(wide).view(np.float64) for span in chain([(0, first)], rest))
