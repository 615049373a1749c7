"""Stands in for the functions with which a PyTorch pickle rebuilds each kind of tensor from storages."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from conformance.errors import InputError
from conformance.tensors import quantised, sparse
from conformance.tensors.casts import cast
from conformance.tensors.dtypes import BFLOAT16, Dtype
from conformance.tensors.formats.pickles import PickledDtype
from conformance.tensors.formats.safetensors_file import DTYPES
from conformance.tensors.formats.unread import Frozen, Parameter, Unread, attributes_of, name_of
from conformance.tensors.quantised_classes import from_torchao
from conformance.tensors.sharded import Cut, Sharded, shard_alone
from conformance.tensors.tensor import BYTE, MAX_DIMENSIONS, Array, LazyTensor, Shape, from_array, within
from conformance.tensors.views import deferred, elementwise, run_of, transpose

MAX_EXPANDED_BYTES = 1 << 30  # of a tensor that repeats its elements through a stride of 0


class NeedsGradient(LazyTensor):
    """In a PyTorch file, a tensor that requires a gradient."""


def dtype_of(kind: object) -> Dtype:
    """Of what a pickle names as a dtype, or as a class of storage."""
    if not isinstance(kind, PickledDtype):
        raise InputError(f"a tensor has the unsupported dtype {name_of(kind)}")
    return kind.dtype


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
    run = run_of(storage, offset, (extent,))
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
    if storage.dtype != BYTE:
        raise ValueError("a tensor has two dtypes")
    if name_of(kind) == "torch.float4_e2m1fn_x2":
        return quantised.from_float4(_view(storage, offset, shape, strides), (*shape[:-1], 2 * shape[-1]))
    dtype = dtype_of(kind)
    elements = within(storage, 0, (storage.size // dtype.itemsize,), dtype)
    tensor = _tensor(elements, offset, shape, strides, requires_grad, hooks, *flags)
    return replace(tensor, storage=(storage, dtype, offset, tensor.shape, tuple(strides), repr(flags)))


def _quantised(
    storage: LazyTensor, offset: int, shape: Shape, strides: Shape, about: tuple[Any, ...], *_: object
) -> LazyTensor:
    _scheme, scales, zeros, *axis = about
    codes = _view(storage, offset, shape, strides)
    scales, zeros = (each if axis else from_array(np.array(float(each))) for each in (scales, zeros))
    return replace(quantised.along_axis(codes, scales, zeros, *axis), storage=codes.storage)


def _sparse(layout: str, parts: tuple[Any, ...]) -> LazyTensor:
    if layout == "torch.sparse_coo":
        return sparse.from_coordinates(*parts[:3])
    return sparse.from_compressed(*parts, by_rows=layout in ("torch.sparse_csr", "torch.sparse_bsr"))


def _parameter(tensor: object, requires_grad: bool, *_: object) -> object:
    if type(tensor) not in (LazyTensor, NeedsGradient):  # it has more to keep than this mark
        return tensor
    return (Parameter if requires_grad else Frozen)(**vars(tensor))


def _from_device(
    values: LazyTensor | Array, kind: PickledDtype, _device: object, requires_grad: bool
) -> LazyTensor:
    """XLA and other devices without storages save a copy, which may be of a wider dtype."""
    tensor = values if isinstance(values, LazyTensor) else from_array(np.asarray(values))
    tensor = run_of(cast(tensor, kind.dtype), 0, tensor.shape)  # a copy for each name says nothing of ties
    return NeedsGradient(**vars(tensor)) if requires_grad else tensor


def _subclass(rebuild: Callable[..., object], kind: object, arguments: Any, state: object) -> object:
    made = rebuild(*arguments)
    if not isinstance(made, Unread):
        return made
    # It is a wrapper, with no elements of its own.
    made.__setstate__(state)
    shape, attributes = tuple(arguments[2]), attributes_of(made)
    if name_of(kind).endswith(".DTensor"):
        return _shard(shape, attributes["_local_tensor"], attributes_of(attributes["_spec"]))
    return from_torchao(name_of(kind), shape, attributes) or made


def _shard(shape: Shape, local: LazyTensor, spec: dict[str, Any]) -> Sharded:
    coordinates = attributes_of(spec["mesh"])["_coordinate_on_dim"]
    cuts = (
        Cut(name_of(placement).rpartition(".")[2], attributes_of(placement).get("dim"), coordinate)
        for placement, coordinate in zip(spec["placements"], coordinates, strict=True)
    )
    return shard_alone(shape, local, tuple(cuts))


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
    "QInt8": "i1",
    "QUInt8": "u1",
    "QInt32": "i4",
}
REBUILDERS: dict[str, object] = {
    **{f"torch.{kind}Storage": np.dtype(code) for kind, code in _STORAGES.items()},
    **{f"torch.{dtype.name}": dtype for dtype in DTYPES.values()},
    "torch.BFloat16Storage": BFLOAT16,
    "torch.Size": tuple,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_qtensor": _quantised,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_xla_tensor": _from_device,
    "torch.serialization._get_layout": lambda name: name,
    "torch.storage.UntypedStorage": np.dtype(np.uint8),
}
