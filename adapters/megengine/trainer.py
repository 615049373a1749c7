"""The training loop, as MegEngine's documentation writes it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import megengine
import megengine.functional as F
import numpy as np
from megengine import Tensor, amp
from megengine.autodiff import GradManager
from megengine.optimizer import MultiStepLR, clip_grad_norm, clip_grad_value

from conformance import spec
from conformance.spec import Arrays, Batch, Case, State, StepResult, param_shapes

from ..helpers import with_injections
from ..layers import joined, seed_of
from .device import device_of, naming_the_cause, to_numpy
from .losses import mean_loss
from .missing_features import require_support
from .model import MASK, build_network, convertible
from .optimizers import build_optimizer, read_slots, write_slots
from .packing import Tensors
from .strategy import Strategy

Passes = tuple[list[Tensor], list[Tensor], list[Tensors], Tensors]  # losses, outputs, masks and gradients


class Feed(NamedTuple):
    """One micro-batch. All that changes between steps is a tensor, since a trace keeps Python's values."""

    tensors: Tensors
    differentiable: list[str]
    share: Tensor
    addends: Tensors  # the injection, or zeros, for each gradient that the case ever spoils


class MegEngineTrainer:
    def __init__(self, case: Case, strategy: Strategy | None = None) -> None:
        require_support(case)
        self.case, self.strategy = case, strategy or Strategy()
        self.network, self.tensors, self.packing = build_network(case)
        self._convert()
        if "dropout" in spec.features(case):
            megengine.random.seed(seed_of(case, self.strategy.shard[0]))
        self.trainable = self._holding(case.trainable())
        self.optimizer = build_optimizer(case, self.trainable, self.packing)
        self.manager = GradManager().attach(self.trainable.values(), self.strategy.callbacks())
        self._keep_second_biases_at_zero()
        self.scheduler = self.scaler = None
        if isinstance(schedule := case.schedule, spec.StepDecay):
            self.scheduler = MultiStepLR(self.optimizer, sorted(schedule.milestones), schedule.gamma)
        if scaler := case.scaler:
            factors = scaler.growth_factor, scaler.backoff_factor
            self.scaler = amp.GradScaler(scaler.scale, *factors, scaler.growth_interval)
        # Two functions, since a trace cannot branch and the update may be skipped.
        # And a trace holds the loss scale as a constant, so each scale needs its own.
        self.backward_at: dict[float, Callable[[list[Feed]], Passes]] = {}
        self.update = self.strategy.compile(self._update)

    def _convert(self) -> None:
        if self.case.layout == "channels-last":
            for module in convertible(self.network):
                amp.convert_module_format(module)

    def _holding(self, names: Iterable[str]) -> Tensors:
        holders = (self.packing.regions[name].holder for name in names)
        return {holder: self.tensors[holder] for holder in holders}

    def _keep_second_biases_at_zero(self) -> None:
        """The case's LSTM has one bias and MegEngine's two, in a tensor that cannot be frozen in part."""
        ones = {name: np.ones(shape) for name, shape in self.case.trainable().items()}
        for layer in spec.all_layers(self.case.model):
            if isinstance(layer, spec.LSTM) and (flat := self.trainable.get(layer.name)) is not None:
                (used,) = self.packing.pack(ones, {layer.name: flat}).values()
                self.manager.attach(flat, lambda _, grad, used=used: grad * used)

    def set_state(self, state: State) -> None:
        self.packing.write(state.params | state.buffers, self.tensors)
        write_slots(self.optimizer, self.trainable, self.packing, state.slots)
        if self.scheduler:
            self.scheduler.step(int(state.counters["schedule_step"]))
        if self.scaler:
            scale, clean_steps = state.counters["loss_scale"], state.counters["growth_tracker"]
            counters = {"scale_factor": scale, "_growth_tracker": clean_steps}
            self.scaler.load_state_dict(self.scaler.state_dict() | counters)

    def get_state(self) -> State:
        buffers = self.packing.unpack(self.tensors)
        params = {name: buffers.pop(name) for name in param_shapes(self.case.model)}
        counters: dict[str, float] = {}
        if self.scheduler:
            counters["schedule_step"] = self.scheduler.current_epoch
        if self.scaler:
            saved = self.scaler.state_dict()
            counters |= {"loss_scale": saved["scale_factor"], "growth_tracker": saved["_growth_tracker"]}
        slots = read_slots(self.case, self.optimizer, self.trainable, self.packing)
        return State(params, buffers, slots, counters)

    @naming_the_cause()
    def train_step(self, batch: Batch) -> StepResult:
        batch = batch.shard(self.case.loss, *self.strategy.shard)
        feeds = self._feeds(batch)
        scale = self.scaler.scale_factor if self.scaler else 1
        gain = scale * self.strategy.shard[1]  # nothing divides it out of the input gradients

        if scale not in self.backward_at:
            self.backward_at[scale] = self._compiled_backward(batch)
        self.optimizer.clear_grad()
        losses, outputs, masks, unscaled = self.backward_at[scale](feeds)
        grads, handed, left = self._read(unscaled), None, None
        if self._should_update():
            if batch.injection and batch.injection.after_unscaling:
                self._inject(self._addends([batch.injection.param], batch.injection))
            handed = self._read(self.update())
            left = self._read(self._grads())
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
            masks=joined([{name: to_numpy(x) for name, x in each.items()} for each in masks]),
            grads=grads,
            handed_grads=handed,
            left_grads=left,
            device=device_of(outputs[0]),
            engaged=engaged,
            evidence=evidence,
            shard=self.strategy.shard,
        )

    def _compiled_backward(self, batch: Batch) -> Callable[[list[Feed]], Passes]:
        backward = self.strategy.compile(self._backward)
        if self.scaler and self.strategy.replays:
            # A scale may last for one step only, so a rehearsal records it and every real step replays.
            state = self.get_state()
            self.optimizer.clear_grad()
            backward(self._feeds(batch))
            self.set_state(state)
        return backward

    def _backward(self, feeds: list[Feed]) -> Passes:
        losses, outputs, masks = [], [], []
        for feed in feeds:
            self.manager.attach([feed.tensors[name] for name in feed.differentiable])
            with self.manager, amp.autocast(enabled=self.case.precision == "fp16-autocast"):
                output = self.network(feed.tensors["input"], seen := dict(feed.tensors))
                loss = mean_loss(self.case.loss, output, feed.tensors["target"]) * feed.share
                objective = loss * self.strategy.shard[1]  # shares add up over the ranks, callbacks average
                if self.scaler:
                    self.scaler.backward(self.manager, objective, unscale_grad=False)
                else:
                    self.manager.backward(objective)
            self._inject(feed.addends)
            losses.append(loss)
            outputs.append(output)
            masks.append({key.removeprefix(MASK): x for key, x in seen.items() if key.startswith(MASK)})
        grads = self._grads()  # the scaler unscales these in place, and on overflow drops them
        if self.scaler:
            self.scaler.unscale(self._to_unscale())
            self.scaler.update()
        return losses, outputs, masks, grads

    def _to_unscale(self) -> list[Tensor]:
        return list(self.trainable.values())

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

    def _feeds(self, batch: Batch) -> list[Feed]:
        spoiled = sorted({i.param for i in self.case.injections if not i.after_unscaling})
        feeds = []
        for micro, due in with_injections(batch):
            tensors = {name: Tensor(array) for name, array in micro.arrays.items()}
            if self.case.layout == "channels-last" and tensors["input"].ndim == 4:
                amp.convert_tensor_format(tensors["input"])
            addends = self._addends(spoiled, due)
            feeds.append(Feed(tensors, micro.differentiable(), Tensor(micro.share), addends))
        return feeds

    def _addends(self, params: list[str], due: spec.Injection | None) -> Tensors:
        arrays = {due.param: spec.injected(due, self.packing.regions[due.param].shape)} if due else {}
        return self.packing.pack(arrays, self._holding(params))

    def _inject(self, addends: Tensors) -> None:
        for name, addend in addends.items():
            param = self.trainable[name]
            param.grad += _moved(addend, -3, -1) if _is_bare(param, param.grad) else addend

    def _grads(self) -> Tensors:
        return {name: param.grad for name, param in self.trainable.items() if param.grad is not None}

    def _read(self, grads: Tensors) -> Arrays:
        bare = {name: g for name, g in grads.items() if _is_bare(self.trainable[name], g)}
        return self.packing.unpack(grads | {name: _moved(g, -1, -3) for name, g in bare.items()})

    def _stateful(self) -> dict[str, Any]:
        parts = {"model": self.network, "optimizer": self.optimizer}
        extras = {"scheduler": self.scheduler, "scaler": self.scaler}
        return parts | {name: part for name, part in extras.items() if part}

    def save(self, folder: Path) -> None:
        states = {name: part.state_dict() for name, part in self._stateful().items()}
        megengine.save(states, self._file(folder))

    def load(self, folder: Path) -> None:
        saved = megengine.load(self._file(folder))
        for name, part in self._stateful().items():
            part.load_state_dict(saved[name])

    def _file(self, folder: Path) -> str:
        return str(folder / f"rank{self.strategy.shard[0]}.pkl")  # ranks have their own running statistics


def _is_bare(param: Tensor, grad: Tensor) -> bool:
    """GradScaler leaves a channels-last gradient as it lies, which suits the optimizer, but drops its tag."""
    return bool(param.format == "nhwc" != grad.format)


def _moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    return Tensor(np.ascontiguousarray(np.moveaxis(to_numpy(tensor), source, destination)))
