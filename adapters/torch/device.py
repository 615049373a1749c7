"""Devices, and arrays on their way in and out."""

import os
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from conformance.adapter import InputError
from conformance.spec import Array, Arrays

from ..nvidia import driver_version


def open_device(device: str) -> str:
    if device == "cpu":
        return ""
    if not device.startswith("cuda"):
        raise InputError(f"the torch backend runs on cpu and cuda, not on {device}")
    if torch.version.cuda is None:
        raise InputError(f"torch {torch.__version__} is not a CUDA build")
    if (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise InputError(f"torch finds {torch.cuda.device_count()} CUDA devices, so there is no {device}")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
    torch.use_deterministic_algorithms(True, warn_only=True)  # some pooling backwards have no such kernel
    torch.backends.cudnn.benchmark = False
    return f"{torch.cuda.get_device_name(device)}, driver {driver_version()}, CUDA {torch.version.cuda}"


def to_torch(array: Array, device: torch.device) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:  # DLPack cannot carry it out of NumPy
        return torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def placed_like(tensor: torch.Tensor, array: Array) -> torch.Tensor:
    """The array on the tensor's device, and cut into the same shards. Every rank has all of it."""
    whole = to_torch(array, tensor.device)
    if not isinstance(tensor, DTensor):
        return whole
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return distribute_tensor(whole, tensor.device_mesh, placements, src_data_rank=None)


def to_numpy(tensor: torch.Tensor) -> Array:
    """All of it, so every rank that holds a shard must make the same call."""
    tensor = tensor.detach()
    dense = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().to_dense()
    if dense.dtype == torch.bfloat16:
        return np.array(dense.view(torch.int16).numpy().view(ml_dtypes.bfloat16), order="C")
    return np.array(dense.numpy(), order="C")


def to_arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    return {name: to_numpy(tensor) for name, tensor in tensors.items()}
