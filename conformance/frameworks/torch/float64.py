"""Runs PyTorch code in float64, on copies of the tensors that it meets."""

import functools
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from conformance.errors import InputError
from conformance.frameworks.torch import devices

_WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64)
_WIDER[torch.complex64] = torch.complex128
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_DRAWS = ("rand", "randn", "rand_like", "randn_like")


class NoKernel(InputError):
    """In float64."""


class Widener:
    """Gives the step one copy of each tensor that was there before it, so that it writes to no original.

    What would lie on a device that has no float64 goes to the CPU.
    """

    def __init__(self, reachable: list[Any], *, wide: bool = True) -> None:
        """Unless `wide`, the copies keep their dtypes."""
        self.wider = _WIDER if wide else {}
        started = (kind for kind, module in devices.accelerators().items() if devices.is_started(module))
        self._left = {kind for kind in started if wide and not devices.has_float64(torch.device(kind))}
        self._known = {id(each) for each in reachable}
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # originals keep their ids taken

    def __call__(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if isinstance(value, torch.dtype):
            return self.wider.get(value, value)
        if isinstance(value, torch.device | str):
            return torch.device("cpu") if str(value).partition(":")[0] in self._left else value
        if not torch.is_tensor(value):
            return value
        is_leaving = bool(self._left) and value.device.type in self._left
        if not (value.dtype in self.wider or id(value) in self._known or is_leaving):
            return value
        is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(value)  # by vmap or the like
        if is_transformed or not (value.is_leaf or id(value) in self._known):
            return (value.cpu() if is_leaving else value).to(self(value.dtype))
        if id(value) not in self._copies:
            wide = (value.detach().cpu() if is_leaving else value.detach()).to(self(value.dtype), copy=True)
            wide.requires_grad = value.requires_grad
            is_param = isinstance(value, nn.Parameter)
            self._copies[id(value)] = value, nn.Parameter(wide, wide.requires_grad) if is_param else wide
        return self._copies[id(value)][1]


class _Float64(torch.overrides.TorchFunctionMode):
    """Batches, constants and libraries' own casts (the loss of transformers calls .float()) all pass here."""

    def __init__(self, widen: Widener, watch: Callable[[str, Any], None] | None) -> None:
        super().__init__()
        self._widen, self._watch, self._usual_dtype = widen, watch, torch.get_default_dtype()

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options, widen = getattr(function, "__name__", ""), options or {}, self._widen
        if not widen.wider:
            return function(*widen(arguments), **{key: widen(x) for key, x in options.items()})
        if name in _DRAWS:  # in float64 a generator gives other numbers, which would make it another step
            dtype = self._usual_dtype if options.get("dtype") in (None, torch.float64) else options["dtype"]
            return widen(function(*arguments, **options | {"dtype": dtype}))
        arguments, options = widen(arguments), {key: widen(x) for key, x in options.items()}
        if self._watch:
            self._watch(name, arguments)
        if name.startswith("_grouped_mm"):
            return grouped_mm(*arguments, **options)
        try:
            return (torch.Tensor.double if function in _CASTS else function)(*arguments, **options)
        except RuntimeError as error:
            if re.search("(not implemented for '(Complex)?|but found )Double", str(error)):
                raise NoKernel(f"{name} has no float64 kernel") from None
            raise


@contextmanager
def in_float64(widen: Widener, watch: Callable[[str, Any], None] | None = None) -> Iterator[None]:
    """`watch` is shown the name and the arguments of every function."""
    mode = _Float64(widen, watch)
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def backward(*arguments: Any, **options: Any) -> Any:
        with mode:  # PyTorch leaves the mode here, but checkpointing runs forward code again
            return run_backward(*arguments, **options)

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(widen(torch.get_default_dtype()))
        stack.enter_context(mode)
        yield


def eagerly() -> AbstractContextManager[object]:
    return getattr(torch.compiler, "set_stance", nullcontext)("force_eager")


def grouped_mm(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """It has no float64 kernel. A matrix is cut into groups at the offsets; a stack has them already."""
    groups = [] if offs is None else [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    match a.ndim, b.ndim:
        case 2, 3:
            rest = a.new_zeros(len(a) - groups[-1].stop, b.shape[-1])
            product = torch.cat([*(a[group] @ each for group, each in zip(groups, b, strict=True)), rest])
        case 3, 2:
            product = grouped_mm(b.mT, a.mT, offs).mT
        case 2, 2:
            product = torch.stack([a[:, group] @ b[group] for group in groups])
        case _:
            product = a @ b
    return product if bias is None else product + bias


def function_caches() -> list[Any]:
    kind = type(functools.cache(print))
    return [each for each in gc.get_objects() if type(each) is kind]


def forget_cached_tensors(caches: list[Any]) -> None:
    """`functools.cache` shows nobody its entries, so they cannot be put back. It fills itself again."""
    for cached in caches:
        held = gc.get_referents(cached)
        for _ in range(2):  # the table of entries, and a tuple of results
            held += gc.get_referents(*(each for each in held if type(each) in (dict, tuple, list)))
        if any(type(each) is torch.Tensor and each.dtype.itemsize >= 8 for each in held):
            cached.cache_clear()
