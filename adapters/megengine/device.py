"""Devices, and arrays on their way in and out."""

import os

import megengine
import numpy as np
from megengine import Tensor

from conformance.adapter import InputError
from conformance.spec import Array, Shape

from ..nvidia import driver_version

_KINDS = {"cpu": "cpu", "cuda": "gpu"}  # MegEngine's word for each


def open_device(device: str) -> str:
    """Makes it the default device. Left alone, MegEngine takes a GPU if it finds one and the CPU if not."""
    kind, _, number = device.partition(":")
    index = int(number or 0)
    if kind not in _KINDS:
        raise InputError(f"the megengine backend runs on cpu and cuda, not on {device}")
    # MegEngine has no TF32 switch of its own, but cuBLAS and cuDNN obey this one.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    count = megengine.get_device_count(_KINDS[kind])
    if index >= count:
        raise InputError(f"MegEngine finds {count} {kind.upper()} devices, so there is no {device}")
    megengine.set_default_device(f"{_KINDS[kind]}{index}")
    megengine.config.deterministic_kernel = True
    megengine.config.benchmark_kernel = False
    if kind == "cpu":
        return ""
    return f"{megengine.device.get_cuda_device_property(index).name}, driver {driver_version()}"


def device_of(tensor: Tensor) -> str:
    kind, index, _stream = tensor.device.physical_locator
    return f"{'cuda' if kind == 'gpu' else kind}:{index}"


def to_numpy(tensor: Tensor, shape: Shape | None = None) -> Array:
    array = np.array(tensor.numpy(), order="C")
    return array if shape is None else array.reshape(shape)


def like(tensor: Tensor, array: Array) -> Tensor:
    """The array in the tensor's shape and memory format."""
    return Tensor(array.reshape(tensor.shape), tensor.dtype, no_cache=True, format=tensor.format)
