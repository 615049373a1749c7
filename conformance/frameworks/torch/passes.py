"""Watches the backward passes of a training and its optimizers' steps, and knows which pass feeds which."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from conformance.frameworks.torch.operations import in_backward, unwatched
from conformance.frameworks.torch.ranks import local
from conformance.frameworks.trees import params_of

BUILT = -1  # the pass that left a gradient before the first step


@dataclass
class Pass:
    loss: float  # without the scale
    scale: float
    step: int


class Passes:
    """The three empty methods are for a subclass. Updates nest where one optimizer wraps another."""

    def __init__(self, params: dict[str, torch.Tensor], scale: float) -> None:
        self.params = params
        self.names = {id(param): name for name, param in params.items()}
        self.step = 1
        self.scale = scale  # of the loss, in the pass to come
        self.done: list[Pass] = []
        self.raw: dict[str, torch.Tensor] = {}  # each gradient, after the last pass that reached it
        self.sources = {name: [BUILT] for name, param in params.items() if param.grad is not None}
        self.is_compiled = False
        self.is_examined = True  # and not only a step that leads up to one
        self.strangers: dict[int, set[Any]] = defaultdict(set)  # by step: parameters that are not `params`
        self._pending: list[int] = []  # passes that reached no parameter yet, as FSDP's without a sync
        self._before: dict[str, tuple[torch.Tensor, int]] = {}
        self._running: Pass | None = None
        self._is_searching = False  # the optimizer has had its gradients, and may ask for more

    def after_pass(self, reached: list[str]) -> None: ...

    def before_update(self, optimizer: torch.optim.Optimizer, names: list[str]) -> None: ...

    def after_update(self, optimizer: torch.optim.Optimizer) -> None: ...

    @contextmanager
    def watching(self) -> Iterator[None]:
        run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
        eager = torch.compiler.disable  # a compiled step would trace these

        def backward(roots: Any, seeds: Any, *args: Any, accumulate_grad: bool, **kwargs: Any) -> Any:
            # A gradient as a value, checkpointing's inner pass, or a line search
            if not accumulate_grad or in_backward() or self._is_searching:
                return run_backward(roots, seeds, *args, accumulate_grad=accumulate_grad, **kwargs)
            with unwatched():
                started = self._start(roots, seeds)
            result = run_backward(roots, seeds, *args, accumulate_grad=True, **kwargs)
            with unwatched():
                self._collect(list(self.params))
            self.done.append(started)
            self._running, self._before = None, {}
            return result

        with ExitStack() as stack:
            stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", eager(backward)))
            stack.enter_context(register_optimizer_step_pre_hook(eager(self._before_step)))
            stack.enter_context(register_optimizer_step_post_hook(eager(self._after_step)))
            yield

    def feeding(self, names: list[str]) -> tuple[int, ...]:
        return tuple(sorted({each for name in names for each in self.sources.get(name, ())}))

    @property
    def running(self) -> int | None:
        return len(self.done) if self._running else None

    def is_current(self, number: int) -> bool:
        """Whether that pass is of this step."""
        return number != BUILT and (number == len(self.done) or self.done[number].step == self.step)

    def loss_of(self, passes: tuple[int, ...]) -> float:
        known = [*self.done, *filter(None, [self._running])]
        return sum(known[each].loss for each in passes if each != BUILT)

    def _start(self, roots: Any, seeds: Any) -> Pass:
        self._forget_cleared(list(self.sources))
        grads = {name: param.grad for name, param in self.params.items()}
        self._before = {
            name: (grad, local(grad)._version) for name, grad in grads.items() if grad is not None
        }
        self._pending.append(len(self.done))
        for node in _nodes(roots):
            self.is_compiled |= type(node).__name__.startswith("CompiledFunction")
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in self.names:
                self.strangers[self.step].add(leaf)
        pairs = zip(roots, seeds, strict=True)
        loss = sum(float((root * seed).sum()) for root, seed in pairs if isinstance(root, torch.Tensor))
        self._running = Pass(loss / self.scale, self.scale, self.step)
        return self._running

    def _forget_cleared(self, names: list[str]) -> None:
        """A gradient that was zero anyway stays known, or its pass would seem to have been thrown away."""
        for name in filter(self.sources.__contains__, names):
            grad, raw = self.params[name].grad, self.raw.get(name)
            is_old = not self.is_current(self.sources[name][-1])
            if grad is None or (_is_zero(grad) and (is_old or raw is None or not _is_zero(raw))):
                del self.sources[name]
                self.raw.pop(name, None)

    def _collect(self, names: list[str]) -> None:
        reached = []
        for name in names:
            grad, (was, version) = self.params[name].grad, self._before.get(name, (None, 0))
            if grad is not None and (grad is not was or local(grad)._version != version):
                reached.append(name)
                self.sources[name] = sorted({*self.sources.get(name, ()), *self._pending})
        self.after_pass(reached)
        for name in reached:
            self.raw.pop(name, None)  # before the copy is made, to hold one at a time
            self.raw[name] = torch.clone(self.params[name].grad)  # type: ignore[arg-type]
        if reached and not in_backward():
            self._pending = []

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._hand_over(optimizer)
            return None

        def handing_over(compute: Callable[[], Any] = closure) -> Any:
            loss = compute()
            if not self._is_searching:
                self._hand_over(optimizer)
            self._is_searching = True
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": handing_over}
        return (args[0], handing_over), kwargs

    def _hand_over(self, optimizer: torch.optim.Optimizer) -> None:
        names = [self.names[id(each)] for each in params_of(optimizer) if id(each) in self.names]
        with unwatched():
            if self._running:  # an optimizer that steps from a hook
                self._collect(names)
            else:
                self._forget_cleared(names)
            self.before_update(optimizer, list(dict.fromkeys(names)))

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._is_searching = False
        with unwatched():
            self.after_update(optimizer)


def _is_zero(grad: torch.Tensor) -> bool:
    values = local(grad._values() if grad.is_sparse else grad).reshape(-1)
    return not (values[:64].any() or values.any())


def _nodes(roots: Any) -> set[Any]:
    waiting, seen = [getattr(root, "grad_fn", None) for root in roots], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (each for each, _ in node.next_functions)
    return seen
