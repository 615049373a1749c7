"""Reads and writes safetensors files.

The safetensors package cannot serve here: its NumPy side lacks bf16 and fp8, scrambles arrays
that are not contiguous, and cannot read part of a tensor without mapping all of it.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np

from conformance.errors import InputError
from conformance.files import write_atomically
from conformance.tensors.quantised import from_float4
from conformance.tensors.tensor import (
    BYTE,
    MAX_DIMENSIONS,
    MAX_TENSORS,
    Array,
    LazyTensor,
    TensorFile,
    Tensors,
    from_array,
)

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
LFS_POINTER = b"version https://git-lfs"
LFS_CAUSE = "a Git LFS pointer, not the weights; fetch them with `git lfs pull`"

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"I{8 * width}": np.dtype(f"i{width}") for width in (1, 2, 4, 8)},
    **{f"U{8 * width}": np.dtype(f"u{width}") for width in (1, 2, 4, 8)},
    **{f"F{8 * width}": np.dtype(f"f{width}") for width in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "C64": np.dtype(np.complex64),
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_BITS = {code: 8 * dtype.itemsize for code, dtype in DTYPES.items()} | {"F4": 4}
_METADATA = "__metadata__"
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[_Count, _Count]


def open_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """The file's tensors, unread, and its metadata. The whole header is checked first."""
    file = TensorFile(path)
    header = _read_header(file)
    start = 8 + len(header)
    entries, metadata = _parse_header(path, header)
    _check_layout(path, entries, file.size - start)
    return {name: _tensor(file, start, entry) for name, entry in entries.items()}, metadata


def _tensor(file: TensorFile, start: int, entry: _HeaderEntry) -> LazyTensor:
    first, end = entry.data_offsets
    if entry.dtype == "F4":
        return from_float4(file.tensor(start + first, (end - first,), BYTE), entry.shape)
    return file.tensor(start + first, entry.shape, DTYPES[entry.dtype])


def read_small(path: Path, what: str) -> bytes:
    """All of a file that describes tensors. It may be as long as a header."""
    file = TensorFile(path)
    if file.size > MAX_HEADER_BYTES:
        raise InputError(f"{path}: {what} of {file.size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    return file.read(0, file.size).tobytes()


def read_arrays(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    tensors, metadata = open_tensors(path)
    return {name: tensor.load() for name, tensor in tensors.items()}, metadata


def write_arrays(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    write_tensors(path, {name: from_array(np.asarray(array)) for name, array in arrays.items()}, metadata)


def write_tensors(path: Path, tensors: Tensors, metadata: Mapping[str, str]) -> None:
    write_atomically(path, encoded(path, tensors, metadata))


def encoded(path: Path, tensors: Tensors, metadata: Mapping[str, str]) -> Iterator[bytes]:
    # Widest first keeps every tensor aligned, and makes the bytes independent of the order given.
    ordered = dict(sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))
    header = _build_header(path, ordered, metadata)
    chunks = (chunk.tobytes() for tensor in ordered.values() for chunk in tensor.chunks())
    return chain([len(header).to_bytes(8, "little") + header], chunks)


def _build_header(path: Path, tensors: Tensors, metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {_METADATA: dict(sorted(metadata.items()))} if metadata else {}
    offset = 0
    for name, tensor in tensors.items():
        if name == _METADATA or tensor.dtype not in _CODES:
            raise InputError(f"{path}: safetensors cannot hold a {tensor.dtype} tensor named {name!r}")
        end = offset + tensor.size * tensor.dtype.itemsize
        header[name] = _HeaderEntry(_CODES[tensor.dtype], tensor.shape, (offset, end))
        offset = end
    text = msgspec.json.encode(header)
    return text + b" " * (-len(text) % 8)


def _read_header(file: TensorFile) -> bytes:
    head = file.read(0, min(file.size, 32)).tobytes()
    length = int.from_bytes(head[:8], "little")
    if head.startswith(LFS_POINTER):
        cause = LFS_CAUSE
    elif len(head) <= 8:
        cause = f"truncated; it has only {len(head)} bytes" if head else "the file is empty"
    elif head[8:9] != b"{":
        cause = "not a safetensors file"
    elif length > MAX_HEADER_BYTES:
        cause = f"the header claims {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}"
    elif 8 + length > file.size:
        cause = f"truncated; the header claims {length:,} bytes and the file has {file.size:,}"
    else:
        return file.read(8, length).tobytes()
    raise InputError(f"{file.path}: {cause}")


def _parse_header(path: Path, header: bytes) -> tuple[dict[str, _HeaderEntry], dict[str, str]]:
    where = ""
    try:
        fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        notes = msgspec.json.decode(fields.pop(_METADATA, b"null"), type=dict[str, str] | None)
        if len(fields) > MAX_TENSORS:
            raise ValueError(f"{len(fields):,} tensors; the limit is {MAX_TENSORS:,}")
        entries = {}
        for name, raw in fields.items():
            where = f" at {name!r}"
            entries[name] = msgspec.json.decode(raw, type=_HeaderEntry)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged header{where}: {error}") from None
    return entries, notes or {}


def _check_layout(path: Path, entries: dict[str, _HeaderEntry], available: int) -> None:
    """The tensors must fill the rest of the file exactly, with no gap and no overlap."""
    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _BITS:
            raise InputError(f"{path}: {name!r} has the unsupported dtype {entry.dtype!r}")
        start, end = entry.data_offsets
        needed = -(-math.prod(entry.shape) * _BITS[entry.dtype] // 8)
        if end - start != needed or math.prod(filter(None, entry.shape)) >= 2**59:
            raise InputError(
                f"{path}: the header gives {name!r} {end - start:,} bytes, "
                f"but {entry.dtype} {list(entry.shape)} takes {needed:,}"
            )
        if start != position:
            raise InputError(f"{path}: the header starts {name!r} at byte {start:,}, not {position:,}")
        position = end
    if position != available:
        cause = "truncated" if position > available else "stray bytes at the end"
        raise InputError(f"{path}: {cause}; the header lists {position:,} bytes of data, found {available:,}")
