"""The one lazy tensor: a shape, a dtype and a way to read any run of its elements."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conformance.errors import InputError

Array = NDArray[Any]
Shape = tuple[int, ...]

# Elements per chunk. A few chunks and their temporaries fit in a core's L2 cache.
CHUNK = 1 << 17

# Far above real use; they let a damaged file be refused before it costs memory.
MAX_TENSORS = 1_000_000
MAX_DIMENSIONS = 32


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]  # elements [start, stop) in C order; never write to the result
    shard: str = ""  # the file that holds it, where a checkpoint has several
    storage: Hashable = None  # equal, and not None, for names that are tied to one tensor

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def spans(self, length: int = CHUNK) -> Iterator[tuple[int, int]]:
        size = self.size
        return ((start, min(start + length, size)) for start in range(0, size, length))

    def chunks(self, length: int = CHUNK) -> Iterator[Array]:
        return (self.read(start, stop) for start, stop in self.spans(length))

    def load(self) -> Array:
        return self.read(0, self.size).reshape(self.shape)


Tensors = dict[str, Tensor]


def from_array(array: Array) -> Tensor:
    """A view of the array, copied only if it is not C-contiguous in this machine's byte order."""
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    return Tensor(array.shape, flat.dtype, lambda start, stop: flat[start:stop])


class TensorFile:
    """An open file that tensors read from. It closes when the last of them is dropped.

    Plain reads, not a memory map: mapped pages count as resident, and kill the process if a
    trainer truncates the file meanwhile.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._stream = path.open("rb")
            weakref.finalize(self, self._stream.close)
            self.size = self._stream.seek(0, 2)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        data = np.empty(length, np.uint8)
        try:
            self._stream.seek(offset)
            count = self._stream.readinto(data.data)
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror or error}") from None
        if count != length:
            raise InputError(f"{self.path}: truncated; it ends before byte {offset + length:,}")
        return data

    def tensor(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        width = dtype.itemsize

        def read(start: int, stop: int) -> Array:
            return self.read(offset + start * width, (stop - start) * width).view(dtype)

        return Tensor(shape, dtype, read)
