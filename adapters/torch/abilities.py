"""What a device may lack. It is asked whether it has a thing, never whether it gets it right."""

import warnings
from functools import cache

import torch

from conformance.adapter import Unsupported
from conformance.spec import PRECISIONS, Case

from .unsupported_errors import as_unsupported


def require_abilities(case: Case, device: str) -> None:
    if device == "cpu":
        return
    precision, where = PRECISIONS[case.precision], torch.device(device)
    lacks = _lacks_dtype(where, precision.weights)
    if case.precision.endswith("-autocast"):
        lacks = lacks or _lacks_autocast(where, precision.output)
    if case.scaler:
        lacks = lacks or _lacks_scaler(where)
    if lacks:
        raise Unsupported(f"{where.type} has no {lacks}")


@cache
def _lacks_dtype(device: torch.device, name: str) -> str:
    def held(dtype: torch.dtype) -> torch.dtype:  # some devices store what they cannot compute with
        return torch.ones(2, dtype=dtype).to(device).neg().dtype

    held(torch.float32)  # a device that cannot do this is broken, which is an error
    try:
        found = held(dtype := getattr(torch, name))
    except (TypeError, RuntimeError) as error:
        return f"{name}: {_first_line(error)}"
    return "" if found == dtype else f"{name}: it gives {found} instead"


@cache
def _lacks_autocast(device: torch.device, name: str) -> str:
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with torch.autocast(device.type, getattr(torch, name)):
                if torch.is_autocast_enabled(device.type):
                    return ""
        words = said[0].message if said else "torch leaves it off"
    except (AssertionError, RuntimeError) as error:  # torch asserts that the device's module has autocast
        words = str(error)
    return f"autocast to {name}: {_first_line(words)}"


@cache
def _lacks_scaler(device: torch.device) -> str:
    weight = torch.ones(2, device=device, requires_grad=True)
    scaler, optimizer = torch.amp.GradScaler(device.type), torch.optim.SGD([weight])
    weight.grad = scaler.scale(weight.detach())
    try:
        with as_unsupported():
            scaler.unscale_(optimizer)
            scaler.update()
    except Unsupported as refusal:
        return f"GradScaler: {refusal}"
    except (TypeError, RuntimeError) as error:
        if not _lacks_dtype(device, "float64"):
            raise
        return f"GradScaler, which inverts its scale in float64: {_first_line(error)}"
    return ""


def _first_line(words: object) -> str:
    return str(words).strip().partition("\n")[0]
