"""Turns any framework's array into a Tensor, without importing the framework."""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.errors import InputError
from conformance.tensors import dtypes
from conformance.tensors.quantised import Quantised, along_axis, from_float4
from conformance.tensors.quantised_classes import from_torchao
from conformance.tensors.tensor import Array, LazyTensor, from_array
from conformance.tensors.views import deferred


def loaded(name: str) -> Any:
    """The module of that name; None unless it has been imported."""
    return sys.modules.get(name)


def is_instance(node: object, package: str, *classes: str) -> bool:
    """A framework that was never imported has no instances."""
    module = sys.modules.get(package)
    return module is not None and isinstance(node, tuple(getattr(module, name) for name in classes))


def is_array(value: object) -> bool:
    """Strings and objects in NumPy's clothing are not."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, LazyTensor) or any(
        hasattr(type(value), protocol) for protocol in ("__array__", "__dlpack__", "__array_namespace__")
    )


def to_tensor(name: str, value: Any) -> LazyTensor:
    """Read on demand where the framework allows it. A sharded tensor is gathered, by every rank together."""
    if isinstance(value, LazyTensor):
        return value
    torch = loaded("torch")
    try:
        return _from_torch(torch, value) if torch and torch.is_tensor(value) else _from_other(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot read {name!r}: {cause}") from error


def real_tensor(name: str, value: Any) -> LazyTensor:
    """A complex number becomes two real ones along a new last axis, as PyTorch's optimizers see it."""
    tensor = to_tensor(name, value)
    if tensor.dtype.kind != "c":
        return tensor
    part = np.finfo(tensor.dtype).dtype

    def read(start: int, stop: int) -> Array:
        return tensor.read(start // 2, -(-stop // 2)).view(part)[start % 2 :][: stop - start]

    return replace(tensor, shape=(*tensor.shape, 2), dtype=part, read=read)


def _from_other(value: Any) -> LazyTensor:
    jax = loaded("jax")
    if jax and isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = _to_numpy(value)
    if not dtypes.is_supported(array.dtype):
        raise TypeError(f"the dtype {array.dtype} is not supported")
    return replace(from_array(array), storage=SameArray(value))


def _to_numpy(value: Any) -> Array:
    if not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if hasattr(value, "__array__"):  # first, as NumPy takes no bf16 or fp8 through DLPack
        with suppress(RuntimeError, TypeError, ValueError):
            return np.asarray(value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        if np.lib.NumpyVersion(np.__version__) < "2.1.0":
            raise
        return np.from_dlpack(value, device="cpu")


def _from_torch(torch: Any, value: Any) -> LazyTensor:
    if value.is_meta:
        raise ValueError("it is on the meta device, so it has no values")
    storage: object = SameArray(value)
    tensor = value.detach()
    if hasattr(tensor, "full_tensor"):
        # A collective, so it cannot wait for a read: ranks may read different things.
        tensor = tensor.full_tensor().cpu()
    elif quantised := _quantised(torch, value):
        return replace(quantised, storage=storage)
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    elif tensor.numel():
        storage = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    dtype = dtypes.named(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise TypeError(f"the dtype {tensor.dtype} is not supported")

    def to_numpy(part: Any) -> Array:
        # After Tensor.numpy() a storage can never be resized, as observers and FSDP need. A view that
        # allows it would dangle then, hence the copy.
        flat = part.resolve_conj().resolve_neg().cpu().contiguous().as_strided([part.numel()], [1])
        return np.from_dlpack(flat.view(torch.uint8)).copy().view(dtype)

    shape = tuple(tensor.shape)
    if not tensor.is_contiguous():
        result = deferred(shape, dtype, lambda: to_numpy(tensor))
    else:
        result = LazyTensor(shape, dtype, lambda start, stop: to_numpy(tensor.view(-1)[start:stop]))
    return replace(result, storage=storage)


def _quantised(torch: Any, tensor: Any) -> LazyTensor | None:
    def lazy(value: Any) -> Any:
        return _from_torch(torch, value) if torch.is_tensor(value) else value

    shape, kind = tuple(tensor.shape), type(tensor)
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):
        raise TypeError(f"the dtype {tensor.dtype} is not supported")
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        scale, zero = (from_array(np.array(each)) for each in (tensor.q_scale(), tensor.q_zero_point()))
        return along_axis(lazy(tensor.int_repr()), scale, zero)
    if tensor.is_quantized:
        scales, zeros = lazy(tensor.q_per_channel_scales()), lazy(tensor.q_per_channel_zero_points())
        return along_axis(lazy(tensor.int_repr()), scales, zeros, tensor.q_per_channel_axis())
    if tensor.dtype == getattr(torch, "float4_e2m1fn_x2", None):
        return from_float4(lazy(tensor.view(torch.uint8)), (*shape[:-1], 2 * shape[-1]))
    if not kind.__module__.startswith("torchao."):
        return None
    attributes = {name: lazy(value) for name, value in vars(tensor).items()}
    if known := from_torchao(f"{kind.__module__}.{kind.__name__}", shape, attributes):
        return known
    if kind.dequantize is torch.Tensor.dequantize:  # a wrapper for training, such as fp8's
        return None
    decode = tensor.get_original_weight if kind.__name__ == "NF4Tensor" else tensor.dequantize
    return Quantised(**vars(deferred(shape, dtypes.FLOAT32, lambda: lazy(decode().float()).load())))


class SameArray:
    """Equal for one and the same array. Holds it, so that no other array can get its id."""

    def __init__(self, array: object) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SameArray) and other.array is self.array

    def __hash__(self) -> int:
        return id(self.array)
