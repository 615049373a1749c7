"""The precision of a case, and the switches of arithmetic that PyTorch keeps for a whole process."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch.backends import cuda, cudnn

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import PRECISIONS, Case

from ..products import CONVOLUTIONS, has_layer, has_products
from .execution import Execution

_LIBRARIES: tuple[Any, ...] = (cuda.matmul, cudnn)


def set_precision(case: Case, device: torch.device) -> None:
    if case.precision == "tf32":
        require_tf32(device)
    torch.set_default_dtype(torch.float32)  # in case the mode `remedied` came before


def require_tf32(device: torch.device) -> None:
    if not _has_tf32(device):
        raise Unsupported("TF32 needs an NVIDIA GPU, Ampere or later")


def _has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def switched(case: Case, execution: Execution) -> Iterator[None]:
    """Whatever neither the case nor the mode asks for stays as the user would find it."""
    tf32 = case.precision == "tf32" or execution.tf32
    with ExitStack() as afterwards:
        if tf32 is not None:
            # Putting the older flag back would leave this at "ieee", where it followed the global setting.
            afterwards.callback(setattr, cuda.matmul, "fp32_precision", cuda.matmul.fp32_precision)
            for flags in _LIBRARIES:
                afterwards.callback(setattr, flags, "allow_tf32", flags.allow_tf32)
                flags.allow_tf32 = tf32
        if execution.deterministic:
            afterwards.callback(
                torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled()
            )
            torch.use_deterministic_algorithms(True)
        yield


def narrowed_products(case: Case, device: torch.device) -> Literal["tf32"] | None:
    """By default cuDNN may use TF32, and cuBLAS may not."""
    matmul, library = _LIBRARIES
    concerned = {
        matmul: has_products(case),
        library.conv: has_layer(case, CONVOLUTIONS),
        library.rnn: has_layer(case, (spec.LSTM, spec.GRU)),
    }
    allowed = any(flags.fp32_precision == "tf32" for flags, matters in concerned.items() if matters)
    return "tf32" if allowed and case.precision == "float32" and _has_tf32(device) else None


def weight_dtype(case: Case) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, PRECISIONS[case.precision].weights)
    return dtype


def autocast(case: Case, device: torch.device) -> AbstractContextManager[object]:
    if not case.precision.endswith("-autocast"):
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, PRECISIONS[case.precision].output))
