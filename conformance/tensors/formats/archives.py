"""Lazy tensors inside a zip archive, which is what .npz, .keras and PyTorch files are."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from conformance.errors import InputError
from conformance.tensors.dtypes import Dtype
from conformance.tensors.tensor import BYTE, MAX_TENSORS, Array, LazyTensor, Shape, within
from conformance.tensors.views import windowed

MAX_UNPACKED_BYTES = 256 << 30  # of one compressed member

# A member's own header: its mark, then the lengths of its name and of its extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# The last bytes of a zip64 archive: a mark, the number of members, and two more records.
_ZIP64_END = struct.Struct("<4s28xQ58x")


def stream_of(content: LazyTensor) -> IO[bytes]:
    """A run of bytes as a file, for a library to read."""
    return io.BufferedReader(_Stream(content))


class _Stream(io.RawIOBase):
    def __init__(self, content: LazyTensor) -> None:
        self._content, self._position = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._content.size)[whence]) < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start, stop = (min(self._position + each, self._content.size) for each in (0, len(buffer)))
        buffer[: stop - start] = self._content.read(start, stop).data
        self._position += stop - start
        return stop - start


class Archive:
    def __init__(self, path: Path, content: LazyTensor) -> None:
        """`content` has the bytes of the file at `path`, or of a part of it."""
        self.path, self._content = path, content
        if (count := self._declared_count()) > MAX_TENSORS:
            raise InputError(f"{path}: {count:,} members; the limit is {MAX_TENSORS:,}")
        with self._reading():
            self._zip = zipfile.ZipFile(stream_of(content))
        self.members = {info.filename: info for info in self._zip.infolist() if info.filename[-1:] != "/"}
        # NumPy and PyTorch write no others, and zipfile unpacks the others with no bound on memory.
        methods = {info.compress_type for info in self.members.values()}
        if methods - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise InputError(f"{path}: compressed by another method than deflate")
        self._has_checksums = any(info.CRC for info in self.members.values())  # PyTorch can leave them out

    def head(self, name: str, length: int) -> bytes:
        info = self.members[name]
        if info.compress_type == zipfile.ZIP_STORED and not self._has_checksums:
            return self._bytes(self._start(info), min(length, info.file_size))
        with self._reading(), self._zip.open(name) as stream:
            return stream.read(length)

    def tensor(self, name: str, offset: int, shape: Shape, dtype: Dtype) -> LazyTensor:
        """The tensor that fills a member from `offset` to its end."""
        if name not in self.members:
            raise InputError(f"{self.path}: the archive lacks {name!r}")
        info = self.members[name]
        needed = offset + prod(shape) * dtype.itemsize
        if info.file_size != needed:
            raise InputError(
                f"{self.path}: {name!r} has {info.file_size:,} bytes, but should have {needed:,}"
            )
        if info.compress_type == zipfile.ZIP_STORED:
            return self._checked(info, within(self._content, self._start(info) + offset, shape, dtype))
        if needed > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{self.path}: {name!r} unpacks to {needed:,} bytes; the limit is {MAX_UNPACKED_BYTES:,}"
            )
        return self._compressed(name, offset, shape, dtype)

    def _checked(self, info: zipfile.ZipInfo, tensor: LazyTensor) -> LazyTensor:
        """The whole member is checked when any of it is first read, as a view may never reach its end."""

        @cache
        def check() -> None:
            checksum, member = 0, within(self._content, self._start(info), (info.file_size,), BYTE)
            for chunk in member.chunks(1 << 19):
                checksum = zlib.crc32(chunk.data, checksum)
            if checksum != info.CRC:
                raise InputError(f"{self.path}: damaged archive; {info.filename!r} has a bad CRC")

        def read(start: int, stop: int) -> Array:
            check()
            return tensor.read(start, stop)

        return replace(tensor, read=read) if self._has_checksums else tensor

    def _declared_count(self) -> int:
        """Known before zipfile builds an object for each member. Only a zip64 archive can have many."""
        if (offset := self._content.size - _ZIP64_END.size) < 0:
            return 0
        mark, count = _ZIP64_END.unpack(self._bytes(offset, _ZIP64_END.size))
        return int(count) if mark == b"PK\x06\x06" else 0

    def _bytes(self, offset: int, length: int) -> bytes:
        return self._content.read(offset, offset + length).tobytes()

    def _start(self, info: zipfile.ZipInfo) -> int:
        if 0 <= info.header_offset < self._content.size:
            mark, *lengths = _LOCAL_HEADER.unpack(self._bytes(info.header_offset, _LOCAL_HEADER.size))
            start: int = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if mark == b"PK\x03\x04" and start + info.file_size <= self._content.size:
                return start
        raise InputError(f"{self.path}: damaged archive; {info.filename!r} is not where it should be")

    def _compressed(self, name: str, offset: int, shape: Shape, dtype: Dtype) -> LazyTensor:
        @cache  # kept open, or each window would unpack everything before it again
        def stream() -> IO[bytes]:
            return self._zip.open(name)

        def read(start: int, stop: int) -> Array:
            with self._reading():
                stream().seek(offset + start * dtype.itemsize)
                return np.frombuffer(stream().read((stop - start) * dtype.itemsize), dtype, stop - start)

        return windowed(LazyTensor(shape, dtype, read))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            cause = "its table of contents is missing" if "not a zip" in str(error) else error
            raise InputError(f"{self.path}: truncated or damaged archive: {cause}") from None
