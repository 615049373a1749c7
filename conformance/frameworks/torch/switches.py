"""The parts of PyTorch that a trial changes or listens to while it lasts."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import checkpoint

from conformance.frameworks.torch.passes import Passes
from conformance.frameworks.torch.tracing import caller
from conformance.frameworks.trial import Outcome, Segment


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


@contextmanager
def noting_compiled(passes: Passes) -> Iterator[None]:
    """Not every backend leaves a mark on the graph, but each call of compiled code asks for the stance."""
    eval_frame = importlib.import_module("torch._dynamo.eval_frame")
    ask = getattr(eval_frame, "_callback_from_stance", None)

    def asking(callback: object) -> Any:
        passes.is_compiled |= callable(callback)
        return ask and ask(callback)

    with (
        patch.object(eval_frame, "_callback_from_stance", asking, create=True),
        patch("torch._inductor.config.fallback_random", True),  # so that it draws as eager code does
    ):
        yield
