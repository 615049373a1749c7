"""Devices, and arrays on their way in and out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import megengine
import numpy as np
from megengine import Tensor

from conformance.adapter import InputError
from conformance.spec import Array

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
    if kind == "cpu":
        return ""
    return f"{megengine.device.get_cuda_device_property(index).name}, driver {driver_version()}"


def device_of(tensor: Tensor) -> str:
    kind, index, _stream = tensor.device.physical_locator
    return f"{'cuda' if kind == 'gpu' else kind}:{index}"


@contextmanager
def naming_the_cause() -> Iterator[None]:
    """A kernel's error arrives later, inside one that says only that there was an error."""
    try:
        try:
            yield
        except RuntimeError as error:
            if "unusable due to previous error" in str(error):
                (Tensor(np.ones(64)) + 1).numpy()  # waiting for a kernel brings that error out
            raise
    except Exception as error:
        if type(error).__name__ == "AsyncError" and error.__cause__:
            raise error.__cause__ from None
        raise


def to_numpy(tensor: Tensor) -> Array:
    return np.array(tensor.numpy(), order="C")


def like(tensor: Tensor, array: Array) -> Tensor:
    """The array in the tensor's shape and memory format."""
    return Tensor(array.reshape(tensor.shape), tensor.dtype, no_cache=True, format=tensor.format)
