"""Runs a PyTorch user's own step function again for a recording, and leaves no trace of having done so."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.reruns import NEAR, Rerun, Reruns
from conformance.frameworks.rollback import iterators_of, rolled_back
from conformance.frameworks.torch import float64
from conformance.frameworks.torch.devices import widened
from conformance.frameworks.torch.draws import Redrawing
from conformance.frameworks.torch.noise import Noise
from conformance.frameworks.torch.operations import in_backward, unwatched
from conformance.frameworks.torch.survey import Surveying
from conformance.frameworks.torch.watcher import TorchWatcher
from conformance.frameworks.trial import Survey
from conformance.frameworks.watcher import WatchedStep, Watcher
from conformance.tensors.tensor import Tensors
from conformance.tensors.values import copied

_RECTIFIERS = re.compile(r"(leaky_|p|r)?relu_?|abs_?")
_CHOICES = re.compile(r".*max_pool.*|a?(max|min)(imum)?|topk|sort|cl(amp|ip).*|hard.*|relu6|l1_loss")
_OTHER_KINKS = re.compile(
    r"_*([gl][et]|greater.*|less.*|round|floor|ceil|trunc|sign|long|int)_*|arg.*|.*(median|margin|hinge).*"
    r"|threshold_?|.*shrink|selu_?|grid_sample|fake_quant.*|rnn_relu.*|multinomial|bernoulli"
)


class _ReachedOptimizer(BaseException):
    """Ends the step before it can move a slot or a scheduler. No `except Exception` catches it."""


def reruns(step: Callable[[], object], real: Watcher, buffers: Callable[[], Tensors]) -> Reruns:
    """`real` is the recording's watcher, and `buffers` reads the model's."""
    for name in iterators_of(step):
        raise InputError(f"float64: the function would use up the iterator {name!r}; pass it what it draws")
    rerun, survey = partial(_rerun, step, real, buffers), Survey()
    plain = rerun([Surveying(survey, int)])
    if not plain.seen.grads:
        raise InputError("float64: the function ran no backward pass through the model")
    try:
        exact = rerun([Redrawing(survey.draws, is_strict=False)], near=NEAR * survey.unit)
    except float64.NoKernel as error:
        raise InputError(f"float64: {error}; record without it") from None
    finally:
        float64.forget_cached_tensors(float64.function_caches())

    def noisy(seed: int) -> Rerun | None:
        with suppress(Exception):  # noise may push a value out of its domain
            return rerun([Redrawing(survey.draws, is_strict=False), Noise(seed)])
        return None

    return Reruns(exact, plain, noisy, survey.unit)


def _rerun(
    step: Callable[[], object],
    real: Watcher,
    buffers: Callable[[], Tensors],
    modes: list[AbstractContextManager[object]],
    near: float = 0.0,
) -> Rerun:
    """In float64 if `near` says how close to a kink is worth a note."""
    losses: list[float] = []
    with ExitStack() as stack:
        stack.callback(setattr, real, "seen", WatchedStep())
        stack.callback(setattr, real, "capturing", activations := real.capturing)
        real.capturing = False
        widen = stack.enter_context(_on_copies(real.model, step, real.outside, wide=bool(near)))
        watcher = TorchWatcher(real.model, None, {name: widen(x) for name, x in real.outside.items()})
        watcher.attach(stack, activations=activations)

        def watch(function: str, arguments: Any) -> None:
            watcher.seen.has_kinks |= _is_kink(function, arguments)
            watcher.seen.near_kink = watcher.seen.near_kink or _is_near_kink(function, arguments, near)

        with _until_update(losses), float64.eagerly(), ExitStack() as watching:
            for mode in (*modes, float64.in_float64(widen, watch)):
                watching.enter_context(mode)
            step()
        return Rerun(sum(losses), watcher.take(), {name: copied(x) for name, x in buffers().items()})


@contextmanager
def _on_copies(model: nn.Module, *others: object, wide: bool) -> Iterator[float64.Widener]:
    """Inside, the module holds copies of its tensors. Afterwards all is as it was."""
    with random_state.preserved(), rolled_back(model, *others) as reachable:
        for each in reachable:
            _require_plain(each)
        widen = float64.Widener(reachable, wide=wide)
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                table.update({name: widen(tensor) for name, tensor in table.items()})
        yield widen


@contextmanager
def _until_update(losses: list[float]) -> Iterator[None]:
    """Notes what is back-propagated."""
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def backward(roots: Any, *arguments: Any, accumulate_grad: bool, **options: Any) -> Any:
        if accumulate_grad and not in_backward():  # not checkpointing's inner pass
            with unwatched():
                losses.extend(float(widened(root).sum()) for root in roots)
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
        with suppress(_ReachedOptimizer):
            yield


def _require_plain(node: Any) -> None:
    if not issubclass(type(node), nn.Module):
        return
    is_fsdp = any(base.__name__ in ("FSDPModule", "FullyShardedDataParallel") for base in type(node).__mro__)
    has_shards = any(hasattr(param, "full_tensor") for param in node.parameters(recurse=False))
    if is_fsdp or has_shards or isinstance(node, nn.parallel.DistributedDataParallel):
        raise InputError("float64: a distributed model cannot be run twice; record it in one process")
    if isinstance(node, torch.jit.ScriptModule):
        raise InputError("float64: TorchScript cannot be widened; record the model that it was made from")


def _is_kink(function: str, arguments: Any) -> bool:
    is_known = any(each.fullmatch(function) for each in (_RECTIFIERS, _CHOICES, _OTHER_KINKS))
    return is_known and any(getattr(each, "requires_grad", False) for each in arguments)


def _is_near_kink(function: str, arguments: Any, near: float) -> bool:
    if _RECTIFIERS.fullmatch(function) and arguments and arguments[0].requires_grad:
        sizes = arguments[0].detach().abs()
        return bool(((sizes > 0) & (sizes < near * sizes.mean())).any())
    return bool(_CHOICES.fullmatch(function) and arguments and getattr(arguments[0], "grad_fn", None))
