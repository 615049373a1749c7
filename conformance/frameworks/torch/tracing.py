"""Follows a forward pass call by call, to find where a gradient stops being the derivative."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from conformance.frameworks.torch.noise import Normals
from conformance.frameworks.torch.operations import in_backward, is_real, unwatched
from conformance.frameworks.torch.parts import Parts
from conformance.frameworks.torch.passes import Passes
from conformance.frameworks.trial import Call, Outcome, Shift

_READS_SHAPE_ONLY = ("_like", "new_", "size", "backward", "__repr__", "__format__")
_FSDP = ("RegisterPostBackwardFunction", "_DDPSink")  # they hand gradients on as they are


@contextmanager
def around_functions(wrapper: Callable[[type, Callable[..., Any], tuple[Any, ...]], Any]) -> Iterator[None]:
    """Of custom autograd functions. Below `Function.apply`, which code often binds at import."""

    def apply(kind: Any, *args: Any) -> Any:
        return wrapper(kind, super(_SingleLevelFunction, kind).apply, args)

    with patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        yield


def caller() -> tuple[str, list[int]]:
    """The nearest line outside PyTorch and this package, and the ids of the modules that led there."""
    frame: FrameType | None = sys._getframe(1)
    line, holders = "", []
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if not line and package not in ("torch", "conformance", "contextlib"):
            line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        if frame.f_code.co_name == "_call_impl":
            holders.append(id(frame.f_locals["self"]))
        frame = frame.f_back
    return line, holders


class Tracing(torch.overrides.TorchFunctionMode):
    """A declared surrogate gives what it gave in the trial that filled `held`, and passes no gradient."""

    def __init__(
        self,
        parts: Parts,
        outcome: Outcome,
        shift: Shift | None,
        declared: Sequence[str],
        held: dict[int, Any],
        passes: Passes,
    ) -> None:
        super().__init__()
        self._outcome, self._shift, self._declared, self._held = outcome, shift, declared, held
        self._parts, self._modules, self._passes = parts, parts.module_names(), passes
        self._origins = WeakIdKeyDictionary({param: name for name, param in parts.params.items()})
        self._below: set[int | str] = set(shift.params if shift else ())  # what is computed from these
        self._is_inside = False
        self.slopes: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])  # by backward pass

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        run = partial(function, *args, **kwargs or {})
        if function is torch.autograd.grad and not (kwargs or {}).get("create_graph"):
            return self._call("autograd.grad", "grad", run, args)
        if name in ("grad", "__set__") or any(part in name for part in _READS_SHAPE_ONLY):
            return run()
        return self._call(name, "", run, (args, kwargs))

    def function(self, kind: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        def run() -> Any:
            was_inside, self._is_inside = self._is_inside, True
            try:
                return apply(*args)
            finally:
                self._is_inside = was_inside

        return run() if kind.__name__ in _FSDP else self._call(kind.__name__, "custom", run, args)

    def _call(self, op: str, kind: str, run: Callable[[], Any], given: Any) -> Any:
        with torch._C.DisableTorchFunction():
            live = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor) and x.requires_grad]
        if self._is_inside or not live or in_backward() or not self._passes.is_examined:
            return run()
        result = run()
        with torch._C.DisableTorchFunction():
            outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor | float | np.ndarray)]
            outputs = [x for x in outputs if not isinstance(x, torch.Tensor) or is_real(x) or x.is_complex()]
            is_followed = any(getattr(x, "requires_grad", False) for x in outputs)
            if op == "register_hook":
                kind = "hook"
            elif not outputs and op != "__setitem__":
                return result
            elif outputs and not (is_followed and torch.is_grad_enabled()):
                kind = kind or "cut"
            line, holders = caller()
            module = next(filter(self._modules.__contains__, holders), None)
            inputs = tuple(origin for x in live if (origin := self._origin(x)) is not None)
            call = Call(op, self._modules.get(module or 0, ""), line, inputs, kind)
            self._outcome.calls.append(call)
            return self._follow(call, len(self._outcome.calls) - 1, result, live)

    def _origin(self, tensor: torch.Tensor) -> int | str | None:
        if tensor not in self._origins and isinstance(tensor, torch.nn.Parameter):  # FSDP's whole copy
            for prefix, module in self._parts.modules.items():
                for name, param in module.named_parameters(prefix, recurse=False):
                    self._origins.setdefault(param, name)
        origin: int | str | None = self._origins.get(tensor)
        return origin

    def _follow(self, call: Call, index: int, result: Any, live: list[torch.Tensor]) -> Any:
        names = (call.label, call.op, *([call.module] if call.kind else []))
        if matching := {each for each in self._declared if any(fnmatchcase(name, each) for name in names)}:
            self._outcome.held |= matching
            if call.kind == "hook":
                result.remove()
                return result
            return tree_map(_detached, self._held.setdefault(index, tree_map(_detached, result)))
        if not self._below.isdisjoint(call.inputs):
            self._below.add(index)

        def followed(output: Any) -> Any:
            if not (is_real(output) and output.requires_grad) or any(output is each for each in live):
                return output
            is_view = any(output._base is x or output._base is x._base is not None for x in live)
            if is_view and call.inputs and not call.kind:  # to move it would part it from its base
                self._origins[output] = call.inputs[0]
                return output
            first = self._shift.first_call if self._shift else None
            if self._shift and first is not None and index >= first and index in self._below:
                output = self._moved(output, self._shift.size, index)
            if output.numel() == 1:
                value, terms = output.item(), self._outcome.terms
                output.register_hook(lambda _: terms.setdefault(call.line, []).append(value))
            self._origins[output] = index
            return output

        return tree_map(followed, result)

    def _moved(self, output: torch.Tensor, size: float, index: int) -> torch.Tensor:
        direction = (output.detach() * Normals(index).like(output)).nan_to_num(0, 0, 0)

        def note(grad: torch.Tensor | None) -> None:
            if grad is not None and (number := self._passes.running) is not None:
                with unwatched():
                    terms, sums = (grad * direction).nan_to_num(), self.slopes[number]
                    sums[:] = sums[0] + float(terms.sum()), math.hypot(sums[1], float(terms.norm()))

        # On the sum's input, so that it is the gradient behind any hook that the user adds.
        output.register_hook(note)
        return output + size * direction


def _detached(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return value.detach().requires_grad_(value.requires_grad).clone() if is_tensor else value
