"""Reads what torch.save writes, without PyTorch: a pickle that refers to storages kept beside it."""

import io
from collections.abc import Callable
from functools import cache
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from conformance.errors import InputError
from conformance.tensors.dtypes import Dtype
from conformance.tensors.formats.archives import Archive
from conformance.tensors.formats.pickles import unpickle
from conformance.tensors.formats.safetensors_file import MAX_HEADER_BYTES
from conformance.tensors.formats.torch_tensors import REBUILDERS, dtype_of
from conformance.tensors.tensor import LazyTensor, Shape, TensorFile, from_array

_LEGACY_MARK = 0x1950A86A20F9469CFC6C


def read_archive(archive: Archive) -> object:
    """The format since PyTorch 1.6."""
    pickled = next((name for name in archive.members if name.partition("/")[2] == "data.pkl"), None)
    if pickled is None:
        raise InputError("a zip archive, but neither a PyTorch checkpoint nor .npz")
    root = pickled.removesuffix("data.pkl")
    if f"{root}constants.pkl" in archive.members:
        raise InputError("a TorchScript program, not a checkpoint; save its state dict")
    if f"{root}byteorder" in archive.members and archive.head(f"{root}byteorder", 8) == b"big":
        raise InputError("saved on a big-endian machine, which is not supported")
    if (size := archive.members[pickled].file_size) > MAX_HEADER_BYTES:
        raise InputError(f"its pickle has {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")

    @cache
    def load_storage(reference: tuple[Any, ...]) -> LazyTensor:
        _, kind, key, _, count = reference
        return archive.tensor(f"{root}data/{key}", 0, (count,), dtype_of(kind))

    return unpickle(io.BytesIO(archive.head(pickled, size)), _ALLOWED, load_storage)


def read_stream(path: Path) -> object:
    """A plain pickle, or the format before PyTorch 1.6, which starts as one."""
    file = TensorFile(path)
    with path.open("rb") as stream:
        return _read_stream(stream, file.size, file.tensor)


def _read_stream(
    stream: IO[bytes], size: int, tensor_at: Callable[[int, Shape, Dtype], LazyTensor]
) -> object:
    first = unpickle(stream, _ALLOWED)
    if not (isinstance(first, int) and first == _LEGACY_MARK):
        return first
    declared: dict[str, LazyTensor] = {}
    located: dict[str, LazyTensor] = {}

    def load_storage(reference: tuple[Any, ...]) -> object:
        if reference[0] == "module":  # a class, with its source
            return reference[1]
        _, kind, key, _, count, _ = reference
        if not (isinstance(count, int) and count >= 0):
            raise ValueError("a storage has no size")
        # Where it lies is known only once the whole pickle has been read.
        storage = LazyTensor((count,), dtype_of(kind), lambda start, stop: located[key].read(start, stop))
        return declared.setdefault(key, storage)

    _version, _machine, tree, keys = (unpickle(stream, _ALLOWED, load_storage) for _ in range(4))
    if not isinstance(keys, list) or sorted(map(repr, keys)) != sorted(map(repr, declared)):
        raise InputError("damaged; its storages are not the ones that it lists")
    position = stream.tell()
    for key in keys:  # each is a count of eight bytes, then the elements
        located[key] = tensor_at(position + 8, declared[key].shape, declared[key].dtype)
        position += 8 + declared[key].size * declared[key].dtype.itemsize
    if position > size:
        raise InputError(f"truncated; its tensors end at byte {position:,} of {size:,}")
    return tree


def _storage_from_bytes(data: bytes) -> object:
    """Under pickle.dump, each storage is a file of the old format within the pickle."""

    def tensor_at(offset: int, shape: Shape, dtype: Dtype) -> LazyTensor:
        return from_array(np.frombuffer(data, dtype, prod(shape), offset))

    return _read_stream(io.BytesIO(data), len(data), tensor_at)


_ALLOWED = {**REBUILDERS, "torch.storage._load_from_bytes": _storage_from_bytes}
