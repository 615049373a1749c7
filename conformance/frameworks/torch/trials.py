"""Takes one trial on a new run."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils import checkpoint

from conformance.frameworks import random_state
from conformance.frameworks.torch import float64, ranks
from conformance.frameworks.torch.directions import Directions, widen
from conformance.frameworks.torch.draws import Redrawing, Stilling
from conformance.frameworks.torch.kernels import Replaying
from conformance.frameworks.torch.noise import Noise, Normals
from conformance.frameworks.torch.operations import in_backward, reals, unwatched
from conformance.frameworks.torch.parts import Parts
from conformance.frameworks.torch.passes import Passes
from conformance.frameworks.torch.survey import Surveying
from conformance.frameworks.torch.tracing import Tracing, around_functions, caller
from conformance.frameworks.trees import params_of
from conformance.frameworks.trial import Objective, Outcome, Segment, Tap, Trial
from conformance.tensors.arrays import real_tensor


class Context:
    """What lasts from one trial to the next."""

    def __init__(self, shared: set[int], declared: Sequence[str], scale: float) -> None:
        self.shared, self.declared, self.scale = shared, declared, scale
        self.backoff = 1.0  # by which a loss scaler's scale is lowered, so that nothing overflows
        self.held: dict[int, Any] = {}  # what the declared surrogates gave
        self.room = 0  # float64 elements that fit in memory


class _Halted(Passes):
    """Keeps the gradients of each parameter's first update, and hides them from the optimizer."""

    def __init__(self, params: dict[str, torch.Tensor], scale: float) -> None:
        super().__init__(params, scale)
        self.grads: dict[str, torch.Tensor] = {}
        self.objectives: dict[tuple[int, ...], set[str]] = defaultdict(set)
        self._hidden: list[list[tuple[torch.Tensor, torch.Tensor | None]]] = []

    def before_update(self, optimizer: torch.optim.Optimizer, names: list[str]) -> None:
        self.settle([name for name in names if self.params[name].requires_grad])
        self._hidden.append([(param, param.grad) for param in params_of(optimizer)])
        for param in params_of(optimizer):
            param.grad = None

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        for param, grad in self._hidden.pop() if self._hidden else ():
            param.grad = grad

    def settle(self, names: list[str]) -> None:
        settled = set().union(*self.objectives.values())
        names = [name for name in names if name not in settled]
        found = {name: self.raw[name] for name in names if name in self.raw}
        if not self.done and not found:  # set by hand, as from torch.autograd.grad
            found = {name: grad.clone() for name in names if (grad := self.params[name].grad) is not None}
        if found:
            self.grads |= found
            self.objectives[self.feeding(names)].update(names)


def take(trial: Trial, parts: Parts, step: Callable[[], float | None], context: Context) -> Outcome:
    outcome, directions = Outcome(), Directions(parts)
    if trial.wide:
        widen(parts, context.shared)
    for name in filter(trial.shaken.__contains__, parts.params):
        directions.shake(name)
    shift = trial.shift if trial.shift and trial.shift.first_call is None else None
    for name in filter(shift.params.__contains__, parts.params) if shift else ():
        directions.move(name, shift.size if shift else 0)
    buffers = {name: buffer.clone() for name, buffer in parts.buffers().items()}
    passes, unseen = _Halted(parts.params, context.scale), _other_generators(parts)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # real training shows them once
        stack.enter_context(passes.watching())
        stack.enter_context(_scaling(passes, outcome, context.backoff))
        if trial.compiled:
            stack.enter_context(patch.object(_inductor_config(), "fallback_random", True))
        else:
            _enter_modes(stack, trial, parts, passes, outcome, context)
        outcome.returned = step()
    passes.settle(list(passes.raw))
    outcome.is_random = any(ranks.gathered(outcome.is_random or unseen != _other_generators(parts)))
    outcome.generators = random_state.fingerprint(random_state.get_states())
    outcome.passes, outcome.is_compiled = len(passes.done), passes.is_compiled
    for feeding, names in passes.objectives.items():
        outcome.objectives.append(Objective(frozenset(names), feeding, ranks.mean(passes.loss_of(feeding))))
    for name, grad in ranks.mean_gradients(passes.grads, parts.params).items():
        if passes.scale != 1:
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32)).div_(passes.scale)
        outcome.grads[name], outcome.lengths[name] = real_tensor(name, grad), ranks.length(grad)
        if shift and name in shift.params:
            outcome.slopes[name] = directions.slope(name, grad, outcome.lengths[name])
    for name, buffer in parts.buffers().items():
        was = buffers.get(name)
        if was is not None and was.shape == buffer.shape and not was.to(buffer).equal(buffer):
            outcome.buffers[name] = real_tensor(name, buffer)
    return outcome


def _enter_modes(
    stack: ExitStack, trial: Trial, parts: Parts, passes: Passes, outcome: Outcome, context: Context
) -> None:
    def passes_done() -> int:
        return len(passes.done)

    enter = stack.enter_context
    enter(float64.eagerly())
    enter(_checkpoints(outcome.checkpoints, keep=trial.checkpointed))
    if trial.debugged:
        enter(torch.autograd.detect_anomaly())
    if trial.draws is not None:
        enter(Redrawing(trial.draws, is_strict=trial.wide))
    if not trial.dropout:
        stilling = enter(Stilling())
        stack.callback(lambda: setattr(outcome, "is_random", stilling.is_random))
        enter(_tapping(parts, outcome.taps))
    if trial.noise is not None:
        enter(Noise(trial.noise))
    if trial.surveyed:
        enter(Surveying(outcome.survey, passes_done))
    if trial.replayed:
        enter(around_functions(enter(Replaying(outcome.kernels, context.room // 4)).function))
    if trial.wide:
        enter(_float32_limits())
        enter(float64.in_float64(float64.Widener([])))
    if trial.traced:
        tracing = Tracing(parts, outcome, trial.shift, context.declared, context.held, passes_done)
        enter(around_functions(tracing.function))

        @stack.callback
        def add_slopes() -> None:
            for index in range(len(passes.done)):
                along, length = (ranks.mean(each) / passes.scale for each in tracing.slopes[index])
                outcome.slopes[index] = along, length

        enter(tracing)


def _inductor_config() -> Any:
    import torch._inductor.config

    return torch._inductor.config


def _other_generators(parts: Parts) -> object:
    """All but PyTorch's, whose draws the dispatcher shows."""
    states = [state for name, state in random_state.get_states().items() if not name.startswith("torch")]
    own = [random_state.own_state(each) for each in parts.generators if not isinstance(each, torch.Generator)]
    return random_state.fingerprint([states, own])


@contextmanager
def _scaling(passes: Passes, outcome: Outcome, backoff: float) -> Iterator[None]:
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
def _checkpoints(found: list[Segment], *, keep: bool) -> Iterator[None]:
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
def _float32_limits() -> Iterator[None]:
    """An eps that is taken from the dtype is a part of the formula, and must not shrink with it."""
    finfo, rms_norm = torch.finfo, torch.rms_norm

    def limits(dtype: torch.dtype = torch.float32) -> torch.finfo:
        return finfo(torch.float32 if dtype == torch.float64 else dtype)

    def normalised(values: torch.Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
        return rms_norm(values, shape, weight, limits().eps if eps is None else eps)

    with patch.multiple(torch, finfo=limits, rms_norm=normalised):
        yield


def _tapping(parts: Parts, taps: list[Tap]) -> Any:
    names = parts.module_names()

    def tap(module: nn.Module, inputs: object, output: object) -> None:
        if id(module) not in names or in_backward():
            return
        with unwatched():
            given, made = ([x for x in reals(each) if x.ndim > 1 and x.numel()] for each in (inputs, output))
            if made and not torch._C._functorch.is_functorch_wrapped_tensor(made[0]):
                values = ranks.local(made[0]).double()
                folded = values @ Normals(0).like(values[(0,) * (values.ndim - 1)]).double()
                taps.append(
                    Tap(names[id(module)], ranks.length(given[0]) if given else None, folded.cpu().numpy())
                )

    return nn.modules.module.register_module_forward_hook(tap)
