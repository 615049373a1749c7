"""The one lazy tensor: a shape, a dtype and a way to read any run of its elements."""

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from conformance.errors import InputError

Array = NDArray[Any]
Shape = tuple[int, ...]
BYTE = np.dtype(np.uint8)

# Elements per chunk. A few chunks and their temporaries fit in a core's L2 cache.
CHUNK = 1 << 17
# For the loops that threads run side by side: each call into NumPy may have to wait for the interpreter.
STRIDE = 1 << 20

# Far above real use; they let a damaged file be refused before it costs memory.
MAX_TENSORS = 1_000_000
MAX_DIMENSIONS = 32
MAX_NESTING = 100

_MOST_OPEN_FILES = 64  # macOS allows a process 256


@dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[int, int], Array]  # elements [start, stop) in C order; never write to the result
    shard: str = ""  # the file that holds it, where a checkpoint has several
    storage: Hashable = None  # equal, and not None, for names that are tied to one tensor
    is_plain: bool = False  # reading it keeps no state and calls no framework, so any thread may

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


Tensors = dict[str, LazyTensor]
Bounds = tuple[LazyTensor, LazyTensor]  # the least and the most that each element may be


def from_array(array: Array) -> LazyTensor:
    """A view of the array, copied only if it is not C-contiguous in this machine's byte order."""
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    return LazyTensor(array.shape, flat.dtype, lambda start, stop: flat[start:stop], is_plain=True)


def within(content: LazyTensor, offset: int, shape: Shape, dtype: np.dtype[Any]) -> LazyTensor:
    """The tensor that lies at an offset in a run of bytes."""
    width, read_bytes = dtype.itemsize, content.read

    def read(start: int, stop: int) -> Array:
        return read_bytes(offset + start * width, offset + stop * width).view(dtype)

    return LazyTensor(shape, dtype, read, is_plain=content.is_plain)


def retain_freed_chunks() -> None:
    """glibc gives freed memory back to the system beyond twice the largest block that it has seen freed.

    In a new process that is a chunk or two, so every tensor would fault its pages in anew, which can
    take as long as the check itself. One larger block, never touched, raises the mark.
    """
    np.empty(12 << 20, np.uint8)


class TensorFile:
    """A file that tensors read from. It stays open while they live, unless many others are open.

    Plain reads, not a memory map: mapped pages count as resident, and kill the process if a
    trainer truncates the file meanwhile.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._position = path, threading.Lock()
        try:
            self._absolute, self._stream = path.absolute(), path.open("rb")
            close = weakref.finalize(self, self._stream.close)
            self.size, self._identity = self._stream.seek(0, 2), _identity(self._stream)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None
        if len(_open_files) < _MOST_OPEN_FILES:
            _open_files.add(self)
        else:
            close()

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        data = np.empty(length, np.uint8)
        try:
            with self._absolute.open("rb") if self._stream.closed else nullcontext(self._stream) as stream:
                if self._stream.closed and _identity(stream) != self._identity:
                    raise InputError(f"{self.path}: replaced while it was being read")
                count = self._read_into(data, stream, offset)
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror or error}") from None
        if count != length:
            raise InputError(f"{self.path}: truncated; it ends before byte {offset + length:,}")
        return data

    @property
    def content(self) -> LazyTensor:
        return LazyTensor(
            (self.size,), BYTE, lambda start, stop: self.read(start, stop - start), is_plain=True
        )

    def tensor(self, offset: int, shape: Shape, dtype: np.dtype[Any]) -> LazyTensor:
        return within(self.content, offset, shape, dtype)

    def _read_into(self, data: NDArray[np.uint8], stream: BufferedReader, offset: int) -> int:
        if sys.platform != "win32" and data.size < 1 << 30:  # threads share no position, and so never wait
            return os.preadv(stream.fileno(), [data.data], offset)
        with self._position:
            stream.seek(offset)
            return stream.readinto(data.data)


_open_files: weakref.WeakSet[TensorFile] = weakref.WeakSet()


def _identity(stream: BinaryIO) -> tuple[int, int]:
    status = os.fstat(stream.fileno())
    return status.st_ino, status.st_mtime_ns
