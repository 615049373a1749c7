"""What differs between PyTorch's devices, asked of each one's module. Nothing here starts a device."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


def accelerators() -> dict[str, Any]:
    """The module of each, by type. A plug-in becomes PyTorch's accelerator, and hides the built-in one."""
    ask = getattr(getattr(torch, "accelerator", None), "current_accelerator", torch._C._get_accelerator)
    kinds = [each for each in ("cuda", "xpu") if getattr(torch, each).is_initialized()]
    kinds += [device.type for device in [ask()] if device and device.type != "cpu"]
    return {kind: torch.get_device_module(kind) for kind in kinds if hasattr(torch, kind)}


def is_started(module: Any) -> bool:
    """MPS has no start of its own."""
    return bool(getattr(module, "is_initialized", module.is_available)())


def free_bytes(devices: Iterable[torch.device]) -> Iterator[int]:
    """Of those that would hold a float64 run, and can say."""
    for device in filter(has_float64, devices):
        if ask := getattr(getattr(torch, device.type, None), "mem_get_info", None):
            yield ask(device)[0]


@cache
def has_float64(device: torch.device) -> bool:
    """Of a device in use. Some refuse it, and some give float32 instead."""
    if device.type in ("cpu", "cuda"):
        return True
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        try:
            return torch.ones(1, dtype=torch.float64, device=device).mul(2).dtype == torch.float64
        except (RuntimeError, TypeError):
            return False


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In float64, and on the CPU if its own device has none."""
    held = tensor if has_float64(tensor.device) else tensor.cpu()
    return held.to(torch.complex128 if tensor.is_complex() else torch.float64)
