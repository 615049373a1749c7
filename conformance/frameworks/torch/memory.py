"""Where a tensor lies, and how it is overwritten and put back."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from conformance.frameworks import objects
from conformance.frameworks.restoring import Undo
from conformance.tensors.tensor import Array, Shape

_LARGEST_STATE = 1 << 24  # bytes


def from_numpy(array: Array, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    """A copy of its bytes, since PyTorch takes no bf16 or fp8 from NumPy."""
    return torch.from_numpy(array.reshape(-1).view(np.uint8).copy()).view(dtype).reshape(shape)


def overwrite(tensor: torch.Tensor, array: Array) -> None:
    tensor.detach().copy_(from_numpy(array, tensor.dtype, tensor.shape))


def values_or_nan(buffer: torch.Tensor) -> torch.Tensor | Array:
    """A buffer that loading left on the meta device is as bad as NaN."""
    return np.array(np.nan, np.float32) if buffer.is_meta else buffer


def is_freed(tensor: torch.Tensor) -> bool:
    """As FSDP leaves a view of its memory."""
    is_dense = not (tensor.is_sparse or tensor.is_meta)
    return bool(is_dense and tensor.numel() and not tensor.untyped_storage().nbytes())


def address(tensor: torch.Tensor) -> tuple[str, int] | None:
    """Of its first element, or of this rank's, with the device."""
    local = cast(Any, tensor.detach()).to_local() if hasattr(tensor, "to_local") else tensor
    with suppress(RuntimeError):  # a sparse tensor has none
        return (str(local.device), local.data_ptr()) if local.data_ptr() else None
    return None


def span(tensor: torch.Tensor) -> tuple[tuple[str, int], tuple[str, int]] | None:
    """The first address of its storage and the one past the last, each with the device."""
    if (storage := _storage(tensor)) is None:
        return None
    device, start = str(storage.device), storage.data_ptr()
    return (device, start), (device, start + storage.nbytes())


def attached(tensor: torch.Tensor) -> list[tuple[str, torch.Tensor | None]]:
    """The tensors that it holds, by name."""
    if objects.is_lazy(tensor) or not tensor.is_leaf:
        return []
    return [("grad", tensor.grad), ("values", tensor._values() if tensor.is_sparse else None)]


def undos_of_state(tensor: torch.Tensor) -> Iterator[Undo]:
    """None for a large tensor that is no parameter, which is data."""
    ends = span(tensor)
    if isinstance(tensor, nn.Parameter) or not ends or ends[1][1] - ends[0][1] <= _LARGEST_STATE:
        yield from undos(tensor)


def undos(tensor: torch.Tensor) -> Iterator[Undo]:
    if objects.is_lazy(tensor):
        return
    if (storage := _storage(tensor)) is not None:
        memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        yield partial(_undo_memory, memory, memory.to("cpu", copy=True))
    if tensor.is_leaf and tensor.layout == torch.strided and type(tensor) in (torch.Tensor, nn.Parameter):
        yield partial(_undo_tensor, tensor, tensor.data, tensor.grad, tensor.requires_grad)


def _undo_memory(memory: torch.Tensor, saved: torch.Tensor) -> bool:
    changed = not saved.equal(memory.cpu())
    if changed:
        memory.copy_(saved)
    return changed


def _undo_tensor(
    tensor: torch.Tensor, data: torch.Tensor, grad: torch.Tensor | None, requires_grad: bool
) -> bool:
    """A step may also point a tensor at other memory, resize it, freeze it, or leave a gradient on it."""
    moved = (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape)
    changed = moved or tensor.grad is not grad
    if moved:
        tensor.data = data
    if changed:
        tensor.grad = grad
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    return changed


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None for a tensor that has no memory of its own: empty, sparse, meta, lazy, or a wrapper."""
    with suppress(RuntimeError, ValueError):
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() and storage.nbytes() else None
    return None
