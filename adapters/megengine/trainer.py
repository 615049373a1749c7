"""The training loop, as MegEngine's documentation writes it."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import megengine
import megengine.functional as F
import numpy as np
from megengine import Tensor, amp
from megengine.autodiff import GradManager
from megengine.optimizer import MultiStepLR, clip_grad_norm, clip_grad_value

from conformance import spec
from conformance.spec import Arrays, Batch, Case, State, StepResult, buffer_shapes, param_shapes

from ..lacking import refuse_features
from .device import device_of, like, to_numpy
from .lacks import LACKS
from .losses import mean_loss
from .model import Tensors, build_network
from .optim import build_optimizer, read_slots, write_slots
from .strategy import Strategy


class Feed(NamedTuple):
    """One micro-batch. All that changes between steps is a tensor, since a trace keeps Python's values."""

    tensors: Tensors
    differentiable: list[str]
    share: Tensor
    addends: Tensors  # the injection, or zeros, for each gradient that the case ever spoils


class MegEngineTrainer:
    def __init__(self, case: Case, strategy: Strategy | None = None) -> None:
        refuse_features(LACKS, case)
        self.case, self.strategy = case, strategy or Strategy()
        self.network, self.tensors = build_network(case.model)
        if case.layout == "channels-last":
            amp.convert_module_format(self.network)
        self.shapes = param_shapes(case.model) | buffer_shapes(case.model)
        self.trainable = {name: self.tensors[name] for name in case.trainable()}
        self.optimizer = build_optimizer(case, self.trainable)
        self.manager = GradManager().attach(self.trainable.values(), self.strategy.callbacks())
        self.scheduler = self.scaler = None
        if isinstance(schedule := case.schedule, spec.StepDecay):
            self.scheduler = MultiStepLR(self.optimizer, sorted(schedule.milestones), schedule.gamma)
        if scaler := case.scaler:
            factors = scaler.growth_factor, scaler.backoff_factor
            self.scaler = amp.GradScaler(scaler.scale, *factors, scaler.growth_interval)
        # Two functions, since a trace cannot branch and the update may be skipped.
        # And a trace holds the loss scale as a constant, so each scale needs its own.
        self.backward_at = cache(lambda scale: self.strategy.compile(self._backward))
        self.update = self.strategy.compile(self._update)

    def set_state(self, state: State) -> None:
        arrays = state.params | state.buffers
        for name, tensor in self.tensors.items():
            tensor[...] = like(tensor, arrays[name])
        write_slots(self.optimizer, self.trainable, state.slots)
        if self.scheduler:
            self.scheduler.step(int(state.counters["schedule_step"]))
        if self.scaler:
            scale, clean_steps = state.counters["loss_scale"], state.counters["growth_tracker"]
            counters = {"scale_factor": scale, "_growth_tracker": clean_steps}
            self.scaler.load_state_dict(self.scaler.state_dict() | counters)

    def get_state(self) -> State:
        buffers = self._arrays(self.tensors)
        params = {name: buffers.pop(name) for name in param_shapes(self.case.model)}
        counters: dict[str, float] = {}
        if self.scheduler:
            counters["schedule_step"] = self.scheduler.current_epoch
        if self.scaler:
            saved = self.scaler.state_dict()
            counters |= {"loss_scale": saved["scale_factor"], "growth_tracker": saved["_growth_tracker"]}
        return State(params, buffers, read_slots(self.case, self.optimizer, self.trainable), counters)

    def train_step(self, batch: Batch) -> StepResult:
        batch = batch.shard(self.case.loss, *self.strategy.shard)
        feeds = [self._feed(batch, index) for index in range(len(batch.micro_batches))]
        scale = self.scaler.scale_factor if self.scaler else 1
        gain = scale * self.strategy.shard[1]  # nothing divides it out of the input gradients

        self.optimizer.clear_grad()
        losses, outputs, unscaled = self.backward_at(scale)(feeds)
        grads, handed, left = self._arrays(unscaled), None, None
        if self._should_update():
            if batch.injection and batch.injection.after_unscaling:
                self._inject({batch.injection.param: self._addend(batch.injection.param, batch.injection)})
            handed = self._arrays(self.update())
            left = self._arrays(self._grads())
            if self.scheduler:
                self.scheduler.step()

        engaged, evidence = self.strategy.evidence()
        return StepResult(
            loss=sum(loss.item() for loss in losses),
            output=np.concatenate([to_numpy(output) for output in outputs]),
            input_grads={
                name: np.concatenate([to_numpy(feed.tensors[name].grad) for feed in feeds]) / gain
                for name in feeds[0].differentiable
            },
            grads=grads,
            handed_grads=handed,
            left_grads=left,
            device=device_of(outputs[0]),
            engaged=engaged,
            evidence=evidence,
            shard=self.strategy.shard,
        )

    def _backward(self, feeds: list[Feed]) -> tuple[list[Tensor], list[Tensor], Tensors]:
        losses, outputs = [], []
        for feed in feeds:
            self.manager.attach([feed.tensors[name] for name in feed.differentiable])
            with self.manager, amp.autocast(enabled=self.case.precision == "fp16-autocast"):
                output = self.network(feed.tensors["input"], feed.tensors)
                loss = mean_loss(self.case.loss, output, feed.tensors["target"]) * feed.share
                objective = loss * self.strategy.shard[1]  # shares add up over the ranks, callbacks average
                if self.scaler:
                    self.scaler.backward(self.manager, objective, unscale_grad=False)
                else:
                    self.manager.backward(objective)
            self._inject(feed.addends)
            losses.append(loss)
            outputs.append(output)
        grads = self._grads()  # the scaler unscales these in place, and on overflow drops them
        if self.scaler:
            self.scaler.unscale([self.trainable[name] for name in grads])
            self.scaler.update()
        return losses, outputs, grads

    def _should_update(self) -> bool:
        grads = self._grads().values()
        broken = self.case.skip_nonfinite and any((F.isinf(g) | F.isnan(g)).sum().item() for g in grads)
        return bool(grads) and not broken

    def _update(self) -> Tensors:
        match self.case.clip:
            case spec.ClipNorm(limit):
                clip_grad_norm(self.trainable.values(), limit)
            case spec.ClipValue(limit):
                clip_grad_value(self.trainable.values(), -limit, limit)
        handed = {name: F.copy(grad) for name, grad in self._grads().items()}
        self.optimizer.step()
        return handed

    def _feed(self, batch: Batch, index: int) -> Feed:
        micro = batch.micro_batches[index]
        tensors = {name: Tensor(array) for name, array in micro.arrays.items()}
        if self.case.layout == "channels-last":
            amp.convert_tensor_format(tensors["input"])
        early = {i.param for i in self.case.injections if not i.after_unscaling}
        due = batch.injection
        if due and (due.after_unscaling or due.micro_batch != index):
            due = None
        addends = {param: self._addend(param, due) for param in sorted(early)}
        return Feed(tensors, micro.differentiable(), Tensor(micro.share), addends)

    def _addend(self, param: str, injection: spec.Injection | None) -> Tensor:
        shape = self.shapes[param]
        array = spec.injected(injection, shape) if injection and injection.param == param else np.zeros(shape)
        return like(self.tensors[param], array)

    def _inject(self, addends: Tensors) -> None:
        for name, addend in addends.items():
            self.trainable[name].grad += addend

    def _grads(self) -> Tensors:
        return {name: param.grad for name, param in self.trainable.items() if param.grad is not None}

    def _arrays(self, tensors: Tensors) -> Arrays:
        return {name: to_numpy(tensor, self.shapes[name]) for name, tensor in tensors.items()}

    def _stateful(self) -> dict[str, Any]:
        parts = {"model": self.network, "optimizer": self.optimizer}
        extras = {"scheduler": self.scheduler, "scaler": self.scaler}
        return parts | {name: part for name, part in extras.items() if part}

    def save(self, folder: Path) -> None:
        megengine.save(
            {name: part.state_dict() for name, part in self._stateful().items()}, self._file(folder)
        )

    def load(self, folder: Path) -> None:
        saved = megengine.load(self._file(folder))
        for name, part in self._stateful().items():
            part.load_state_dict(saved[name])

    def _file(self, folder: Path) -> str:
        return str(folder / f"rank{self.strategy.shard[0]}.pkl")  # ranks have their own running statistics
