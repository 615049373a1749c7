"""The kernels that cases are shaped for: how a user picks each, and what the profiler calls it."""

import re
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.adapter import Unsupported
from conformance.spec import Case, Kernel

from .evidence import Event, Evidence, Phase


class Target(NamedTuple):
    phase: Phase
    operators: tuple[str, ...]  # globs of those that do the work on any device
    on_cuda: tuple[str, ...]  # globs of operators and kernels, one of which has to run
    on_cpu: tuple[str, ...] = ()
    attention: SDPBackend | None = None


def _attention(name: str, backend: SDPBackend) -> Target:
    fused = f"aten::_scaled_dot_product_{name}_attention_backward"
    on_cpu = "aten::_scaled_dot_product_flash_attention_for_cpu_backward"
    return Target("backward", ("aten::_scaled_dot_product_*",), (fused,), (on_cpu,), backend)


_PRODUCTS = ("aten::mm", "aten::addmm")
TARGETS: dict[Kernel, Target] = {
    "flash-attention": _attention("flash", SDPBackend.FLASH_ATTENTION),
    "cudnn-attention": _attention("cudnn", SDPBackend.CUDNN_ATTENTION),
    "efficient-attention": _attention("efficient", SDPBackend.EFFICIENT_ATTENTION),
    "multi-tensor": Target(
        "update",
        ("aten::_foreach_*", "aten::_fused_*", "aten::add_", "aten::addcdiv_"),
        ("multi_tensor_apply*",),
    ),
    "vectorised-norm": Target("forward", ("aten::*_norm",), ("vectorized_layer_norm*",)),
    "wide-softmax": Target("forward", ("aten::_log_softmax",), ("cunn_SoftMaxForward*",)),
    "sorted-embedding": Target("backward", ("aten::embedding_dense_backward",), ("compute_grad_weight*",)),
    "tensor-cores": Target(
        "forward",
        _PRODUCTS,
        ("nvjet*", "*tensorop*", "*_tensor[0-9]*", "*gmma*", "*_[sh]168*", "*_[sh]884*", "*warpgroup*"),
    ),
    "matrix-product": Target("forward", _PRODUCTS, _PRODUCTS),
    "split-k": Target("forward", _PRODUCTS, ("*splitK*", "*split_k_on*", "*SplitK*")),
    "cudnn-convolution": Target("forward", ("aten::*_convolution",), ("aten::cudnn_convolution",)),
    "channels-last-pooling": Target(
        "backward", ("aten::avg_pool2d_backward",), ("avg_pool2d_backward*nhwc*",)
    ),
}
_BOOKKEEPING = ("*elementwise*", "Mem*")


def chosen(case: Case, device: torch.device) -> AbstractContextManager[object]:
    """A kernel that refuses the case leaves it to the math one, and the evidence then says so."""
    backend = TARGETS[case.kernel].attention if case.kernel in TARGETS else None
    if backend is None or not _is_nvidia(device):
        return nullcontext()
    if backend != SDPBackend.EFFICIENT_ATTENTION and torch.cuda.get_device_capability(device) < (8, 0):
        raise Unsupported(f"{case.kernel} needs an NVIDIA GPU, Ampere or later")
    return sdpa_kernel([backend, SDPBackend.MATH], set_priority=True)


def what_ran(kernel: Kernel, device: torch.device, events: Collection[Event], *, owed: bool) -> Evidence:
    target = TARGETS[kernel]
    operators = {e.name for e in events if not e.on_device and _fits(e.name, target.operators)}
    launched = {_short(e.name) for e in events if e.on_device}
    names = sorted(operators) + sorted(name for name in launched if not _fits(name, _BOOKKEEPING))
    text = f"{target.phase} ran {', '.join(names) or 'none of ' + ', '.join(target.operators)}"
    wanted = target.on_cuda if _is_nvidia(device) else target.on_cpu if device.type == "cpu" else ()
    if owed and wanted and not any(_fits(name, wanted) for name in names):
        return Evidence(False, f"the case missed its kernel, {kernel} ({' or '.join(wanted)}): {text}")
    return Evidence(True, text)


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def _fits(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _short(signature: str) -> str:
    """A C++ kernel's own name. CUTLASS has it as the argument of a template."""
    plain = re.sub(r"^void |\(anonymous namespace\)::|cutlass::Kernel2?<", "", signature)
    return re.split(r"[<>(]", plain)[0].rpartition("::")[2].strip()
