"""Watches a few steps of real training: gradients, clips, updates and schedules."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from conformance.frameworks.history import Event, History, Update, Witness
from conformance.frameworks.param_groups import read_groups
from conformance.frameworks.torch import clips, memory, ranks
from conformance.frameworks.torch.parts import Parts, parts_of
from conformance.frameworks.torch.passes import Passes
from conformance.frameworks.trees import params_of
from conformance.frameworks.watcher import slots_of
from conformance.spec import ClipNorm, ClipValue
from conformance.tensors.arrays import real_tensor
from conformance.tensors.tensor import Tensors


class RealSteps(Passes):
    """With a `norm`, each backward pass leaves gradients of that length. With `plain`, no kernel is fused."""

    def __init__(
        self,
        run: object,
        parts: Parts,
        witness: Witness,
        scale: float,
        norm: float | None = None,
        *,
        plain: bool = False,
    ) -> None:
        super().__init__(parts.params, scale)
        self._parts, self._witness, self._norm, self._plain = parts, witness, norm, plain
        self._run, self.history = run, History()
        self._epochs = self._read_epochs()
        self._stepped: dict[int, tuple[torch.optim.Optimizer, str]] = {}
        self._open: Event | None = None
        witness.between_steps(0, _lazy(parts.params), _lazy(parts.buffers()))

    @contextmanager
    def watching(self) -> Iterator[None]:
        scale_loss = torch.amp.GradScaler.scale

        def scale(scaler: torch.amp.GradScaler, loss: Any) -> Any:
            if scaler.is_enabled():
                self.scale, self.history.is_scaled = scaler.get_scale(), True
            return scale_loss(scaler, loss)

        with ExitStack() as stack:
            stack.enter_context(super().watching())
            stack.enter_context(patch.object(torch.amp.GradScaler, "scale", torch.compiler.disable(scale)))
            stack.enter_context(clips.hearing(self._note_clip))
            yield

    def end_step(self, loss: float | None) -> None:
        self._note(None)
        self.history.losses.append(loss)
        self._witness.between_steps(self.step, _lazy(self.params), _lazy(self._parts.buffers()))
        self.step += 1

    def idle(self) -> list[str]:
        return [name for name, each in self._parts.optimizers.items() if id(each) not in self._stepped]

    def finish(self) -> History:
        history, parts = self.history, self._parts
        history.idle = self.idle()
        for name, scheduler in parts.schedulers.items():
            optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)
            history.schedulers[name] = id(optimizer) in self._stepped
            history.epochs[name] = float(getattr(scheduler, "last_epoch", 0))
        if ranks.count() == 1:  # FSDP computes with copies
            first, second = (set(map(id, self.strangers[step])) for step in (1, 2))
            history.has_strangers, history.makes_params = bool(first), bool(first - second and second - first)
        history.apart = ranks.differing(self.params)
        return history

    def after_pass(self, reached: list[str]) -> None:
        if not self.done:  # a trainer makes them only once it trains
            now = parts_of(self._run)
            self._parts.optimizers, self._parts.schedulers = now.optimizers, now.schedulers
            self._epochs = self._read_epochs() | self._epochs
        grads = [grad for name in reached if (grad := self.params[name].grad) is not None]
        if self._norm and 0 < (length := math.hypot(*map(ranks.length, grads))) < math.inf:
            factor = self._norm * self.scale / ranks.mean(length)
            for grad in grads:
                grad.mul_(factor)
        self._note(Event("backward", self.step, frozenset(reached), passes=(len(self.done),)))

    def before_update(self, optimizer: torch.optim.Optimizer, names: list[str]) -> None:
        label = self._label(optimizer)
        if any(id(each) not in self.names and each.grad is not None for each in params_of(optimizer)):
            self.history.unseen.add(label)
        places = Counter(filter(None, map(memory.address, params_of(optimizer))))
        self.history.doubled |= {x for x in names if places[memory.address(self.params[x]) or ("", 0)] > 1}
        for group in optimizer.param_groups:
            self.history.kernels |= {key for key in ("fused", "foreach") if group.get(key)}
            group |= {key: False for key in ("fused", "foreach") if self._plain and key in group}
        if bool(getattr(optimizer, "found_inf", False)):  # a fused kernel is called even to skip a step
            return
        held = self._trained_by(optimizer)
        handed = {name: param.grad for name, param in held.items() if param.grad is not None}
        if (unscaled_by := getattr(optimizer, "grad_scale", None)) is not None:
            handed = {name: grad / unscaled_by for name, grad in handed.items()}
        events = self.history.events
        since = max((at for at, each in enumerate(events) if each.kind == "backward"), default=0)
        passes = self.feeding(names)
        self._note(None)
        self._open = Event("update", self.step, frozenset(held), label, passes=passes)
        update = Update(
            optimizer=label,
            step=self.step,
            weights=_lazy(held),
            slots=slots_of(held, optimizer.state),
            handed=_lazy(handed),
            raw=_lazy(ranks.mean_gradients(self.raw, self.params)),
            scale=self.scale,
            loss=ranks.mean(self.loss_of(passes)),
            groups=read_groups(optimizer, self.names),
            clips=[each for each in events[since:] if each.clip and not each.params.isdisjoint(handed)],
        )
        self._witness.before_update(update)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._witness.after_update(_lazy(self._trained_by(optimizer)), is_wrapper=self._open is None)
        self._note(self._open)
        self._open = None

    def _trained_by(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        own = (each for each in params_of(optimizer) if id(each) in self.names)
        return {self.names[id(each)]: each for each in own if each.requires_grad or each.grad is not None}

    def _label(self, optimizer: torch.optim.Optimizer) -> str:
        """One that is made anew in each step goes by one name, so that its state is expected to last."""
        if id(optimizer) not in self._stepped:
            known = (name for name, each in self._parts.optimizers.items() if each is optimizer)
            first = next((self.names[id(x)] for x in params_of(optimizer) if id(x) in self.names), "nothing")
            label = next(known, f"the {type(optimizer).__name__} of {first}")
            self.history.is_remade |= any(label == name for _, name in self._stepped.values())
            self._stepped[id(optimizer)] = optimizer, label
        return self._stepped[id(optimizer)][1]

    def _note_clip(self, params: list[torch.Tensor], clip: ClipNorm | ClipValue | None) -> None:
        names = frozenset(self.names.get(id(each), "") for each in params)
        self._note(Event("clip", self.step, names, clip=clip))

    def _note(self, event: Event | None) -> None:
        """A scheduler's steps show in its count, whichever class overrides its `step`."""
        for name, epoch in (epochs := self._read_epochs()).items():
            params = params_of(self._parts.schedulers[name].optimizer)
            stepped = Event("schedule", self.step, frozenset(self.names.get(id(x), "") for x in params), name)
            self.history.events += [stepped] * min(epoch - self._epochs[name], 1000)
        self._epochs = epochs
        self.history.events += [event] if event else []

    def _read_epochs(self) -> dict[str, int]:
        return {name: int(getattr(each, "last_epoch", 0)) for name, each in self._parts.schedulers.items()}


def _lazy(tensors: dict[str, torch.Tensor]) -> Tensors:
    return {name: real_tensor(name, tensor) for name, tensor in tensors.items()}
