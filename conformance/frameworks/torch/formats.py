"""The format in which PyTorch may multiply float32 numbers: its switches allow it, and the device has it."""

import os
from collections.abc import Iterable
from typing import Literal

import torch
from torch import nn

from conformance.spec.precision import PrecisionName

Kind = Literal["matmul", "conv", "rnn"]  # each has its own switch

_NARROW = {"tf32": "tf32", "bf16": "bfloat16"}  # from a switch's value
_LAYERS: dict[Kind, type] = {"matmul": nn.Module, "conv": nn.modules.conv._ConvNd, "rnn": nn.RNNBase}


def product_format(kind: Kind, device: torch.device) -> str:
    name = _NARROW.get(_allowed(kind, device.type))
    return name if name and has_hardware(name, device) else "float32"


def precision_of(modules: Iterable[nn.Module]) -> PrecisionName | None:
    """Of their float32 weights, if it is narrower than they are. Any module may multiply matrices."""
    uses = {
        (kind, param.device)
        for module in modules
        for param in module.parameters(recurse=False)
        for kind, layer in _LAYERS.items()
        if param.dtype == torch.float32 and isinstance(module, layer)
    }
    formats = {product_format(*each) for each in uses}
    return "bf16-autocast" if "bfloat16" in formats else "tf32" if "tf32" in formats else None


def has_hardware(name: str, device: torch.device) -> bool:
    """Scripts set the switches wherever they run, and most CPUs then compute as before."""
    if device.type == "cuda":
        is_vetoed = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
        return not is_vetoed and torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return device.type != "mps"
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if name == "tf32":
        return bool(getattr(torch.cpu, "_is_amx_fp16_supported", bool)())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _allowed(kind: Kind, device_type: str) -> str:
    """oneDNN's switches follow those that name no backend, so they stand for other devices too."""
    backends, is_cuda = torch.backends, device_type == "cuda"
    if is_cuda and not backends.cudnn.enabled:  # then these are made of matrix products
        kind = "matmul"
    if device_type == "xpu" and getattr(backends.mkldnn, "allow_tf32", False):
        return "tf32"
    # This is behind each `fp32_precision`. The older getters raise once one of those has been set.
    if ask := getattr(torch._C, "_get_fp32_precision_getter", None):
        return str(ask("cuda" if is_cuda else "mkldnn", kind))
    if is_cuda:
        return "tf32" if (backends.cuda.matmul if kind == "matmul" else backends.cudnn).allow_tf32 else "ieee"
    return "bf16" if kind == "matmul" and torch.get_float32_matmul_precision() == "medium" else "ieee"
