"""Reads what torch.save writes, without PyTorch: a pickle that refers to storages kept beside it."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from conformance.errors import InputError
from conformance.tensors.casts import cast
from conformance.tensors.dtypes import BFLOAT16, Dtype
from conformance.tensors.formats.archives import Archive
from conformance.tensors.formats.pickles import PickledDtype, unpickle
from conformance.tensors.formats.safetensors_file import DTYPES, MAX_HEADER_BYTES
from conformance.tensors.tensor import MAX_DIMENSIONS, Array, LazyTensor, Shape, TensorFile, from_array
from conformance.tensors.views import deferred, elementwise, transpose

MAX_EXPANDED_BYTES = 1 << 30  # of a tensor that repeats its elements through a stride of 0
_LEGACY_MARK = 0x1950A86A20F9469CFC6C


class NeedsGradient(LazyTensor):
    """In a PyTorch file, a tensor that requires a gradient."""


class Parameter(LazyTensor):
    """In a PyTorch file, a `Parameter`."""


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
        return archive.tensor(f"{root}data/{key}", 0, (count,), kind.dtype)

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

    def load_storage(reference: tuple[Any, ...]) -> LazyTensor:
        _, kind, key, _, count, _ = reference
        if not (isinstance(kind, PickledDtype) and isinstance(count, int) and count >= 0):
            raise ValueError("a storage has no dtype or no size")
        # Where it lies is known only once the whole pickle has been read.
        storage = LazyTensor((count,), kind.dtype, lambda start, stop: located[key].read(start, stop))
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


def _tensor(
    storage: LazyTensor,
    offset: int,
    shape: Shape,
    strides: Shape,
    requires_grad: bool = False,
    _hooks: object = None,
    flags: Any = None,
) -> LazyTensor:
    tensor = _view(storage, offset, shape, strides)
    # `z.conj()` and `z.conj().imag` are saved as the elements of `z`, with a flag.
    for flag, operation in {"conj": np.conjugate, "neg": np.negative}.items():
        if flags and flags.get(flag):
            tensor = _through(operation, tensor)
    return NeedsGradient(**vars(tensor)) if requires_grad else tensor


def _through(operation: np.ufunc, tensor: LazyTensor) -> LazyTensor:
    return replace(elementwise(tensor, tensor.dtype, operation), storage=(tensor.storage, operation))


def _view(storage: LazyTensor, offset: int, shape: Shape, strides: Shape) -> LazyTensor:
    shape, strides = tuple(shape), tuple(strides)
    numbers = (offset, *shape, *strides)
    if len(shape) > MAX_DIMENSIONS or not all(isinstance(each, int) and each >= 0 for each in numbers):
        raise ValueError("a tensor has an impossible shape")
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 in shape:
        return from_array(np.empty(shape, storage.dtype))
    if offset + extent > storage.size:
        raise ValueError(f"a tensor of shape {list(shape)} reaches past the end of its storage")
    run = LazyTensor(
        (extent,), storage.dtype, lambda start, stop: storage.read(offset + start, offset + stop)
    )
    return replace(_strided(run, shape, strides), storage=(storage, offset, shape, strides))


def _strided(run: LazyTensor, shape: Shape, strides: Shape) -> LazyTensor:
    if _is_contiguous(shape, strides):
        return replace(run, shape=shape)
    if _is_contiguous(shape[::-1], strides[::-1]):
        return transpose(replace(run, shape=shape[::-1]))
    width = run.dtype.itemsize
    if prod(shape) > run.size and prod(shape) * width > MAX_EXPANDED_BYTES:
        raise InputError(f"a tensor expands to {list(shape)}; the limit is {MAX_EXPANDED_BYTES:,} bytes")

    def load() -> Array:
        steps = [stride * width if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
        return np.ndarray(shape, run.dtype, run.load().view(np.uint8), strides=steps)

    return deferred(shape, run.dtype, load)


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or strides[axis] == prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def _tensor_with_dtype(storage: LazyTensor, *arguments: Any) -> LazyTensor:
    """Newer dtypes have no storage class: the storage is bytes, and the tensor names the dtype."""
    offset, shape, strides, requires_grad, hooks, kind, *flags = arguments
    dtype: Dtype = kind.dtype
    width = dtype.itemsize
    if storage.dtype != np.uint8:
        raise ValueError("a tensor has two dtypes")

    def read(start: int, stop: int) -> Array:
        return storage.read(start * width, stop * width).view(dtype)

    elements = LazyTensor((storage.size // width,), dtype, read)
    tensor = _tensor(elements, offset, shape, strides, requires_grad, hooks, *flags)
    return replace(tensor, storage=(storage, dtype, offset, tensor.shape, tuple(strides), repr(flags)))


def _parameter(tensor: LazyTensor, *_: object) -> LazyTensor:
    return Parameter(**vars(tensor))


def _from_device(
    values: LazyTensor | Array, kind: PickledDtype, _device: object, requires_grad: bool
) -> LazyTensor:
    """XLA and other devices without storages save a copy, which may be of a wider dtype."""
    tensor = values if isinstance(values, LazyTensor) else from_array(np.asarray(values))
    tensor = replace(cast(tensor, kind.dtype), storage=None)  # a copy for each name says nothing of ties
    return NeedsGradient(**vars(tensor)) if requires_grad else tensor


def _with_attributes(
    rebuild: Callable[..., LazyTensor], _class: object, arguments: Any, _state: object
) -> LazyTensor:
    return rebuild(*arguments)


_STORAGES = {
    "Bool": "?",
    "Byte": "u1",
    "Char": "i1",
    "Short": "i2",
    "Int": "i4",
    "Long": "i8",
    "Half": "f2",
    "Float": "f4",
    "Double": "f8",
    "ComplexFloat": "c8",
    "ComplexDouble": "c16",
}
_ALLOWED: dict[str, object] = {
    **{f"torch.{kind}Storage": np.dtype(code) for kind, code in _STORAGES.items()},
    **{f"torch.{dtype.name}": dtype for dtype in DTYPES.values()},
    "torch.BFloat16Storage": BFLOAT16,
    "torch.Size": tuple,
    "torch.Tensor": _parameter,  # named as an argument, never called
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_xla_tensor": _from_device,
    "torch.storage.UntypedStorage": np.dtype(np.uint8),
    "torch.storage._load_from_bytes": _storage_from_bytes,
}
