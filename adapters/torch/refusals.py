"""Notices an operator that raised, although the step went on. The profiler lists it as if it had run."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

# The functions through which Python calls an operator, and what the profiler calls it.
_CALLERS = {
    torch._ops.OpOverload.__call__.__code__: lambda names: names["self"].name().partition(".")[0],
    torch._ops.OpOverloadPacket.__call__.__code__: lambda names: names["self"]._qualified_op_name,
}


def _forwards(base: type[torch.autograd.Function]) -> Iterator[tuple[CodeType, str]]:
    """Of every autograd function. Its `apply` has no frame from torch 2.14 on."""
    for kind in base.__subclasses__():
        if "forward" in vars(kind) and (code := getattr(inspect.unwrap(kind.forward), "__code__", None)):
            yield code, kind.__name__
        yield from _forwards(kind)


@contextmanager
def noting_refusals(raised: dict[str, str]) -> Iterator[None]:
    """Fills `raised` with the error of each, by its name in the profiler."""
    forwards = dict(_forwards(torch.autograd.Function))
    errors: dict[FrameType, str] = {}  # a frame that handles its error goes on to return a value

    def on_call(frame: FrameType, event: str, value: Any) -> Any:
        code = frame.f_code
        if event == "exception":
            errors[frame] = f"{value[0].__name__}: {value[1]}"[:200]
        elif event == "return" and (error := errors.pop(frame, "")) and value is None:
            raised[forwards.get(code) or _CALLERS[code](frame.f_locals)] = error
        return on_call if code in _CALLERS or code in forwards else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
