"""The parts of PyTorch that a trial changes or listens to while it lasts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils import checkpoint

from conformance.frameworks.torch import ranks
from conformance.frameworks.torch.noise import Normals
from conformance.frameworks.torch.operations import in_backward, reals, unwatched
from conformance.frameworks.torch.parts import Parts
from conformance.frameworks.torch.passes import Passes
from conformance.frameworks.torch.tracing import caller
from conformance.frameworks.trial import Outcome, Segment, Tap


@contextmanager
def only_scaling(passes: Passes, outcome: Outcome, backoff: float) -> Iterator[None]:
    """A loss scaler only scales here. Its other work is checked in real training."""

    def scale(scaler: torch.amp.GradScaler, loss: Any) -> Any:
        if not scaler.is_enabled():
            return loss
        passes.scale, outcome.is_scaled = scaler.get_scale() / backoff, True
        return loss * passes.scale if torch.is_tensor(loss) else [scale(scaler, each) for each in loss]

    def step(_: object, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)

    def nothing(*_: object, **__: object) -> None: ...

    eager = torch.compiler.disable
    with patch.multiple(
        torch.amp.GradScaler, scale=eager(scale), step=step, unscale_=nothing, update=nothing
    ):
        yield


@contextmanager
def noting_checkpoints(found: list[Segment], *, keep: bool) -> Iterator[None]:
    """Below `checkpoint`, which code imports by name."""
    reentrant = checkpoint.CheckpointFunction.apply
    other = checkpoint._checkpoint_without_reentrant_generator

    def apply(function: Callable[..., Any], preserves: bool, *args: Any) -> Any:
        needs_grad = any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
        found.append(Segment(caller()[0], preserves, is_cut_off=not needs_grad))
        return reentrant(function, preserves, *args) if keep else function(*args)

    def generate(function: Callable[..., Any], preserves: bool = True, *args: Any, **kwargs: Any) -> Any:
        found.append(Segment(caller()[0], preserves))
        return other(function, preserves, *args, **kwargs) if keep else (None for _ in range(1))

    with (
        patch.object(checkpoint.CheckpointFunction, "apply", apply),
        patch.object(checkpoint, "_checkpoint_without_reentrant_generator", generate),
    ):
        yield


@contextmanager
def float32_limits() -> Iterator[None]:
    """An eps that is taken from the dtype is a part of the formula, and must not shrink with it."""
    finfo, rms_norm = torch.finfo, torch.rms_norm

    def limits(dtype: torch.dtype = torch.float32) -> torch.finfo:
        return finfo(torch.float32 if dtype == torch.float64 else dtype)

    def normalised(values: torch.Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
        return rms_norm(values, shape, weight, limits().eps if eps is None else eps)

    with patch.multiple(torch, finfo=limits, rms_norm=normalised):
        yield


def tapping(parts: Parts, taps: list[Tap]) -> AbstractContextManager[object]:
    names = parts.module_names()

    def tap(module: nn.Module, inputs: object, output: object) -> None:
        if id(module) not in names or in_backward():
            return
        with unwatched():
            given, made = ([x for x in reals(each) if x.ndim > 1 and x.numel()] for each in (inputs, output))
            if not made or torch._C._functorch.is_functorch_wrapped_tensor(made[0]):
                return
            values = ranks.local(made[0]).double()
            folded = values @ Normals(0).like(values[(0,) * (values.ndim - 1)]).double()
            length = ranks.length(given[0]) if given else None
            taps.append(found := Tap(names[id(module)], length, folded.cpu().numpy(), []))

        def note(grad: torch.Tensor | None) -> None:
            if grad is not None and not found.favoured:
                with unwatched():
                    lowest, place = ranks.local(grad).min(-1)
                    found.favoured.append(place.where(lowest < 0, -1).cpu().numpy())

        with unwatched():
            if made[0].grad_fn:
                made[0].register_hook(note)

    return nn.modules.module.register_module_forward_hook(tap)
