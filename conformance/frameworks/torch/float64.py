"""Runs a PyTorch user's own step function in float64, and leaves no trace of having done so."""

import functools
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.torch.operations import in_backward
from conformance.frameworks.torch.rollback import iterators_of, rolled_back

_NEAR = 2.0**-18  # of a tensor's typical size: as far as float32 rounding may have moved an element
_WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64)
_WIDER[torch.complex64] = torch.complex128
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_DRAWS = ("rand", "randn", "rand_like", "randn_like")
_RECTIFIERS = re.compile(r"(leaky_|p|r)?relu_?|abs_?")
_CHOICES = re.compile(r".*max_pool.*|a?(max|min)(imum)?|topk|sort|cl(amp|ip).*|hard.*|relu6|l1_loss")


class _ReachedOptimizer(BaseException):
    """Ends the step before it can move a slot or a scheduler. No `except Exception` catches it."""


class _NoKernel(InputError):
    """In float64."""


@dataclass
class Float64Step:
    loss: float = 0.0  # the sum of what was back-propagated
    near_kink: bool = False  # rounding may send a float32 run down another branch


class Widener:
    """Gives the step one copy of each tensor that was there before it, so that it writes to no original."""

    def __init__(self, reachable: list[Any]) -> None:
        self._known = {id(each) for each in reachable}
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # originals keep their ids taken

    def __call__(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not (torch.is_tensor(value) and (value.dtype in _WIDER or id(value) in self._known)):
            return value
        is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(value)  # by vmap or the like
        if is_transformed or not (value.is_leaf or id(value) in self._known):
            return value.to(self(value.dtype))
        if id(value) not in self._copies:
            wide = value.detach().to(self(value.dtype), copy=True)
            wide.requires_grad = value.requires_grad
            is_param = isinstance(value, nn.Parameter)
            self._copies[id(value)] = value, nn.Parameter(wide, wide.requires_grad) if is_param else wide
        return self._copies[id(value)][1]


@contextmanager
def widened(model: nn.Module, step: Callable[[], object], *others: object) -> Iterator[Widener]:
    """Inside, the module holds float64 copies of its tensors. Afterwards all is as it was."""
    for name in iterators_of(step):
        raise InputError(f"float64: the function would use up the iterator {name!r}; pass it what it draws")
    with random_state.preserved(), rolled_back(model, step, others) as reachable:
        for each in reachable:
            _require_plain(each)
        widen = Widener(reachable)
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                table.update({name: widen(tensor) for name, tensor in table.items()})
        try:
            yield widen
        finally:
            forget_cached_tensors(function_caches())


class _Float64(torch.overrides.TorchFunctionMode):
    """Batches, constants and libraries' own casts (the loss of transformers calls .float()) all pass here."""

    def __init__(self, widen: Widener, watch: Callable[[str, Any], None] | None) -> None:
        super().__init__()
        self._widen, self._watch, self._usual_dtype = widen, watch, torch.get_default_dtype()

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options, widen = getattr(function, "__name__", ""), options or {}, self._widen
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
                raise _NoKernel(f"{name} has no float64 kernel") from None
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
        torch.set_default_dtype(torch.float64)
        stack.enter_context(mode)
        yield


def eagerly() -> AbstractContextManager[object]:
    return getattr(torch.compiler, "set_stance", nullcontext)("force_eager")


def run_until_update(step: Callable[[], object], widen: Widener) -> Float64Step:
    outcome = Float64Step()
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def watch(function: str, arguments: Any) -> None:
        outcome.near_kink = outcome.near_kink or _is_near_kink(function, arguments)

    def backward(roots: Any, *arguments: Any, accumulate_grad: bool, **options: Any) -> Any:
        if accumulate_grad and not in_backward():  # not checkpointing's inner pass
            outcome.loss += sum(float(root.detach().sum()) for root in roots)
        return run_backward(roots, *arguments, accumulate_grad=accumulate_grad, **options)

    def stop(*_: object, **__: object) -> None:
        raise _ReachedOptimizer

    def stop_after_closure(_: object, arguments: Any, options: Any) -> None:
        if closure := options.get("closure") or next(iter(arguments[1:]), None):
            closure()
        raise _ReachedOptimizer

    def scale(scaler: torch.amp.GradScaler, loss: Any) -> Any:
        """The scaler's own would note this step, and then refuse the real one."""
        return loss * scaler.get_scale() if torch.is_tensor(loss) else [scale(scaler, x) for x in loss]

    with ExitStack() as stack:
        # Any optimizer: the recording may have been given none, or one of several.
        stack.enter_context(register_optimizer_step_pre_hook(stop_after_closure))
        stack.enter_context(patch.multiple(torch.amp.GradScaler, scale=scale, unscale_=stop, step=stop))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward))
        try:
            with eagerly(), in_float64(widen, watch), suppress(_ReachedOptimizer):
                step()
        except _NoKernel as error:
            raise InputError(f"float64: {error}; record without it") from None
    return outcome


def _require_plain(node: Any) -> None:
    if not issubclass(type(node), nn.Module):
        return
    is_fsdp = any(base.__name__ in ("FSDPModule", "FullyShardedDataParallel") for base in type(node).__mro__)
    has_shards = any(hasattr(param, "full_tensor") for param in node.parameters(recurse=False))
    if is_fsdp or has_shards or isinstance(node, nn.parallel.DistributedDataParallel):
        raise InputError("float64: a distributed model cannot be run twice; record it in one process")
    if isinstance(node, torch.jit.ScriptModule):
        raise InputError("float64: TorchScript cannot be widened; record the model that it was made from")


def _is_near_kink(function: str, arguments: Any) -> bool:
    if _RECTIFIERS.fullmatch(function) and arguments and arguments[0].requires_grad:
        sizes = arguments[0].detach().abs()
        return bool(((sizes > 0) & (sizes < _NEAR * sizes.mean())).any())
    return bool(_CHOICES.fullmatch(function) and arguments and getattr(arguments[0], "grad_fn", None))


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
