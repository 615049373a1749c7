"""Notices an operator that raised, although the step went on. The profiler lists it as if it had run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

# The functions through which Python calls an operator or an autograd function, and what each calls it.
_CALLERS = {
    torch._ops.OpOverload.__call__.__code__: lambda names: names["self"].name().partition(".")[0],
    torch._ops.OpOverloadPacket.__call__.__code__: lambda names: names["self"]._qualified_op_name,
    torch.autograd.Function.apply.__code__: lambda names: names["cls"].__name__,
}


@contextmanager
def noting_refusals(raised: dict[str, str]) -> Iterator[None]:
    """Fills `raised` with the error of each, by its name in the profiler."""

    def on_call(frame: FrameType, event: str, value: Any) -> Any:
        if event == "exception":
            raised[_CALLERS[frame.f_code](frame.f_locals)] = f"{value[0].__name__}: {value[1]}"[:200]
        return on_call if frame.f_code in _CALLERS else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
