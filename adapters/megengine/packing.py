"""Where the case's tensors lie among MegEngine's, whose attention and LSTM hold theirs in a single one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from megengine import Tensor

from conformance.spec import Array, Arrays, Shape

from .device import like, to_numpy

Tensors = dict[str, Tensor]


class Region(NamedTuple):
    holder: str  # the name of the MegEngine tensor that it is a part of
    shape: Shape
    start: int = 0
    transposed: bool = False

    def within(self, array: Array) -> Array:
        """A view. A scalar, such as a count of steps, serves all that its holder holds."""
        if not array.ndim:
            return array
        part = array.reshape(-1)[self.start : self.start + math.prod(self.shape)]
        return part.reshape(self.shape[::-1]).T if self.transposed else part.reshape(self.shape)


@dataclass(frozen=True)
class Packing:
    regions: dict[str, Region]

    def unpack(self, tensors: Tensors) -> Arrays:
        """From tensors by holder to arrays by the case's names."""
        held = {holder: to_numpy(tensor) for holder, tensor in tensors.items()}
        return {
            name: at.within(held[at.holder]).copy() for name, at in self.regions.items() if at.holder in held
        }

    def pack(self, arrays: Arrays, models: Tensors) -> Tensors:
        """The other way, in the form of the models, with zeros for what is not given."""
        held = {holder: np.zeros(model.shape, model.dtype) for holder, model in models.items()}
        for name, at in self.regions.items():
            if name in arrays and at.holder in held:
                at.within(held[at.holder])[...] = arrays[name]
        return {holder: like(models[holder], array) for holder, array in held.items()}

    def write(self, arrays: Arrays, tensors: Tensors) -> None:
        for holder, value in self.pack(arrays, tensors).items():
            tensors[holder][...] = value
