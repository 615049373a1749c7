"""The precision of a case, and the switches that PyTorch keeps for a whole process."""

from contextlib import AbstractContextManager, nullcontext

import torch

from conformance.adapter import Unsupported
from conformance.spec import PRECISIONS, Case


def set_precision(case: Case, device: torch.device) -> None:
    tf32 = case.precision == "tf32"
    if tf32 and (device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0)):
        raise Unsupported("TF32 needs an NVIDIA GPU, Ampere or later")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.set_default_dtype(torch.float32)  # in case the mode `remedied` came before


def weight_dtype(case: Case) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, PRECISIONS[case.precision].weights)
    return dtype


def autocast(case: Case, device: torch.device) -> AbstractContextManager[object]:
    if not case.precision.endswith("-autocast"):
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, PRECISIONS[case.precision].output))
