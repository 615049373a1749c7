"""Devices, and arrays on their way in and out."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from conformance.adapter import InputError
from conformance.spec import Array, Arrays

from ..nvidia import driver_version
from .group import whole

_HINTS = {
    "rocm": "its ROCm build calls AMD's GPUs cuda",
    "gpu": "name the kind, such as cuda, mps or xpu",
    "cpu": "write cpu, with no number",
}
_FROM_A_VENDOR = "a vendor's device needs its package installed, or imported by an adapter's file"


def open_device(device: str) -> str:
    """Changes no setting, so a run gets what the device's users get."""
    if device == "cpu":
        return ""
    kind, _, number = device.partition(":")
    try:
        module = torch.get_device_module(kind)
    except RuntimeError:
        module = None
    if module in (None, torch.cpu):
        raise InputError(f"torch has no device {device}; {_HINTS.get(kind, _FROM_A_VENDOR)}")
    if kind == "cuda" and not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise InputError(f"torch {torch.__version__} is not a CUDA build")
    index, count = int(number or 0), module.device_count() if module.is_available() else 0
    if index >= count:
        raise InputError(f"torch {torch.__version__} finds {count} {kind} devices, so there is no {device}")
    name = str(module.get_device_name(index)) if hasattr(module, "get_device_name") else kind
    if kind != "cuda":
        return name
    if torch.version.hip:
        return f"{name}, ROCm {torch.version.hip}"
    return f"{name}, driver {driver_version()}, CUDA {torch.version.cuda}"


def to_torch(array: Array, device: torch.device) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:  # DLPack cannot carry it out of NumPy
        return torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def placed_like(tensor: torch.Tensor, array: Array) -> torch.Tensor:
    """The array on the tensor's device, and cut into the same shards. Every rank has all of it."""
    plain = to_torch(array, tensor.device)
    if not isinstance(tensor, DTensor):
        return plain
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return distribute_tensor(plain, tensor.device_mesh, placements, src_data_rank=None)


def to_numpy(tensor: torch.Tensor) -> Array:
    """All of it, so every rank that holds a shard must make the same call."""
    tensor = tensor.detach()
    dense = (whole(tensor) if isinstance(tensor, DTensor) else tensor).cpu().to_dense()
    if dense.dtype == torch.bfloat16:
        return np.array(dense.view(torch.int16).numpy().view(ml_dtypes.bfloat16), order="C")
    return np.array(dense.numpy(), order="C")


def to_arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    return {name: to_numpy(tensor) for name, tensor in tensors.items()}
