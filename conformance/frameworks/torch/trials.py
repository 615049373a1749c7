"""Takes one trial on a new run."""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from conformance.frameworks import random_state
from conformance.frameworks.torch import float64, ranks, switches
from conformance.frameworks.torch.directions import Directions, widen
from conformance.frameworks.torch.draws import Redrawing, Stilling
from conformance.frameworks.torch.kernels import Replaying
from conformance.frameworks.torch.noise import Noise
from conformance.frameworks.torch.operations import unwatched
from conformance.frameworks.torch.parts import Parts
from conformance.frameworks.torch.passes import Passes
from conformance.frameworks.torch.survey import Surveying
from conformance.frameworks.torch.taps import tapping
from conformance.frameworks.torch.tracing import Tracing, around_functions
from conformance.frameworks.trees import params_of
from conformance.frameworks.trial import Objective, Outcome, Shift, Trial
from conformance.tensors.arrays import real_tensor

Train = Callable[[Callable[[int], None]], float | None]  # announces each step, and returns the last loss


@dataclass
class Context:
    """What lasts from one trial to the next."""

    shared: set[int] = field(default_factory=set)  # the ids of what is the caller's
    declared: Sequence[str] = ()
    scale: float = 1.0  # of the loss, in a step that has no scaler
    backoff: float = 1.0  # by which a loss scaler's scale is lowered, so that nothing overflows
    held: dict[int, Any] = field(default_factory=dict)  # what the declared surrogates gave
    room: int = 0  # float64 elements that fit in memory


class _Halted(Passes):
    """Keeps the gradients of each parameter's first update, and hides them from the optimizer."""

    def __init__(self, params: dict[str, torch.Tensor], scale: float) -> None:
        super().__init__(params, scale)
        self.grads: dict[str, torch.Tensor] = {}
        self.objectives: dict[tuple[int, ...], set[str]] = defaultdict(set)
        self._hidden: list[list[tuple[torch.Tensor, torch.Tensor | None]]] = []

    def before_update(self, optimizer: torch.optim.Optimizer, names: list[str]) -> None:
        if self.is_examined:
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


def take(trial: Trial, parts: Parts, train: Train, context: Context) -> Outcome:
    outcome, directions = Outcome(), Directions(parts)
    own = [name for name, param in parts.params.items() if id(param) not in context.shared]
    if trial.wide:
        widen(parts, context.shared)
    for name in filter(trial.shaken.__contains__, own):
        directions.shake(name)
    shift = trial.shift if trial.shift and trial.shift.first_call is None else Shift(0.0, frozenset())
    buffers = {name: buffer.clone() for name, buffer in parts.buffers().items()}
    passes, unseen = _Halted(parts.params, context.scale), _other_generators(parts)

    def before_step(number: int) -> None:
        passes.step, passes.is_examined = number, number > trial.after
        if passes.is_examined:
            with unwatched():
                for name in filter(shift.params.__contains__, own):
                    directions.move(name, shift.size)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # real training shows them once
        stack.enter_context(passes.watching())
        stack.enter_context(switches.only_scaling(passes, outcome, context.backoff))
        if trial.compiled:
            stack.enter_context(switches.noting_compiled(passes))
        else:
            _enter_modes(stack, trial, parts, passes, outcome, context)
        outcome.returned = train(before_step)
    passes.settle([name for name, fed in passes.sources.items() if passes.is_current(fed[0])])
    outcome.is_random = any(ranks.gathered(outcome.is_random or unseen != _other_generators(parts)))
    outcome.generators = random_state.fingerprint(_states(of_torch=True))
    outcome.passes = sum(each.step == passes.step for each in passes.done)
    outcome.is_compiled, outcome.scale = passes.is_compiled, passes.scale
    for feeding, names in passes.objectives.items():
        outcome.objectives.append(Objective(frozenset(names), feeding, ranks.mean(passes.loss_of(feeding))))
    for name, grad in ranks.mean_gradients(passes.grads, parts.params).items():
        if passes.scale != 1:
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32)).div_(passes.scale)
        outcome.grads[name], outcome.lengths[name] = real_tensor(name, grad), ranks.length(grad)
        if name in shift.params:
            outcome.slopes[name] = directions.slope(name, grad, outcome.lengths[name])
    for name, buffer in parts.buffers().items():
        was = buffers.get(name)
        if was is not None and was.shape == buffer.shape and not was.to(buffer).equal(buffer):
            outcome.buffers[name] = real_tensor(name, buffer)
    return outcome


def _enter_modes(
    stack: ExitStack, trial: Trial, parts: Parts, passes: Passes, outcome: Outcome, context: Context
) -> None:
    enter = stack.enter_context
    enter(float64.eagerly())
    enter(switches.noting_checkpoints(outcome.checkpoints, keep=trial.checkpointed))
    if trial.debugged:
        enter(torch.autograd.detect_anomaly())
    if trial.draws is not None:
        enter(Redrawing(trial.draws, is_strict=trial.wide))
    if not trial.dropout:
        stilling = enter(Stilling())
        stack.callback(lambda: setattr(outcome, "is_random", stilling.is_random))
        enter(tapping(parts, outcome))
    if trial.noise is not None:
        enter(Noise(trial.noise, trial.gain))
    if trial.surveyed:
        enter(enter(Surveying(outcome.survey, passes.done.__len__)).following(parts))
    if trial.replayed:
        enter(around_functions(enter(Replaying(outcome.kernels, context.room // 4)).function))
    if trial.wide:
        enter(switches.float32_limits())
        enter(float64.in_float64(float64.Widener([])))
    if trial.traced:
        tracing = Tracing(parts, outcome, trial.shift, context.declared, context.held, passes)
        enter(around_functions(tracing.function))

        @stack.callback
        def add_slopes() -> None:
            for index in range(len(passes.done)):
                along, length = (ranks.mean(each) / passes.scale for each in tracing.slopes[index])
                outcome.slopes[index] = along, length

        enter(tracing)


def _other_generators(parts: Parts) -> object:
    """All but PyTorch's, whose draws the dispatcher shows."""
    own = (each for each in parts.generators if not isinstance(each, torch.Generator))
    return pickle.dumps([_states(of_torch=False), *map(random_state.own_state, own)])


def _states(*, of_torch: bool) -> list[object]:
    return [
        state for name, state in random_state.get_states().items() if name.startswith("torch") == of_torch
    ]
