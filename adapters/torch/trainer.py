"""The training loop, as PyTorch's documentation writes it."""

import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from conformance import spec
from conformance.spec import Arrays, Batch, Case, State, StepResult

from .device import autocast, set_precision, to_numpy, to_torch, weight_dtype
from .evidence import Kernels
from .model import build_network, mean_loss
from .optim import build_optimizer, build_scheduler


class TorchTrainer:
    def __init__(self, case: Case, mode: str, device: str) -> None:
        self.case, self.mode, self.device = case, mode, torch.device(device)
        set_precision(case, self.device)
        self.network, paths = build_network(case.model)
        self.network.to(self.device, weight_dtype(case))
        tensors = self.network.state_dict(keep_vars=True)
        named = {name: tensors[path] for name, path in paths.items()}
        self.params = {name: x for name, x in named.items() if isinstance(x, nn.Parameter)}
        self.buffers = {name: x for name, x in named.items() if name not in self.params}
        trainable = case.trainable()
        for name, param in self.params.items():
            param.requires_grad_(name in trainable)
            param.data = _laid_out(param.data, case.layout)
        self.trainable = {name: self.params[name] for name in trainable}
        self.optimizer = build_optimizer(case, self.trainable, mode)
        self.scheduler = build_scheduler(case.schedule, self.optimizer) if case.schedule else None
        self.scaler = _build_scaler(case.scaler, self.device)

    def set_state(self, state: State) -> None:
        with torch.no_grad():
            for name, array in (state.params | state.buffers).items():
                (self.params | self.buffers)[name].copy_(to_torch(array, self.device))
        if state.slots:
            self._load_slots(state.slots)
        if self.scheduler:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of a schedule that moves before the optimizer
                while self.scheduler.last_epoch < state.counters["schedule_step"]:
                    self.scheduler.step()
        if self.case.scaler:
            counters = {
                "scale": state.counters["loss_scale"],
                "_growth_tracker": state.counters["growth_tracker"],
            }
            self.scaler.load_state_dict(self.scaler.state_dict() | counters)

    def _load_slots(self, slots: dict[str, Arrays]) -> None:
        def like(param: Tensor, array: spec.Array) -> Tensor:
            """A slot has its parameter's memory layout, as if the optimizer had made it."""
            value = to_torch(array, self.device)
            if value.shape == param.shape:
                return torch.empty_like(param).copy_(value)
            return value if value.ndim else value.to("cpu", torch.get_default_dtype())

        names = {param: name for name, param in self.trainable.items()}
        order = [param for group in self.optimizer.param_groups for param in group["params"]]
        saved = self.optimizer.state_dict()
        saved["state"] = {
            index: self._own_step_count() | {slot: like(p, x) for slot, x in slots[names[p]].items()}
            for index, p in enumerate(order)
        }
        self.optimizer.load_state_dict(saved)

    def _own_step_count(self) -> dict[str, Tensor]:
        """torch counts steps even in optimizers whose formula has no use for them."""
        counts = not isinstance(self.case.optimizer, spec.SGD | spec.Muon)
        return {"step": torch.tensor(float(self.case.start.steps_done))} if counts else {}

    def get_state(self) -> State:
        slots = {
            name: {
                slot: to_numpy(torch.as_tensor(value))
                for slot, value in self.optimizer.state.get(self.params[name], {}).items()
                if slot in wanted and value is not None
            }
            for name, wanted in self.case.slots().items()
        }
        counters: dict[str, float] = {}
        if self.scheduler:
            counters["schedule_step"] = self.scheduler.last_epoch
        if self.case.scaler:
            saved = self.scaler.state_dict()
            counters |= {"loss_scale": saved["scale"], "growth_tracker": saved["_growth_tracker"]}
        return State(_arrays(self.params), _arrays(self.buffers), slots, counters)

    def train_step(self, batch: Batch) -> StepResult:
        self.optimizer.zero_grad()
        scale = self.scaler.get_scale()
        passes = [self._backward(batch, index) for index in range(len(batch.micro_batches))]
        losses, outputs, input_grads = zip(*passes, strict=True)
        grads = self._grads(scale)

        late = batch.injection if batch.injection and batch.injection.after_unscaling else None
        # Unless the gradients are needed sooner, unscaling is left to `step`: fused kernels do it themselves.
        unscaled = bool(self.case.clip or late or not self.case.scaler)
        if unscaled:
            self.scaler.unscale_(self.optimizer)
        skip = (
            self.case.skip_nonfinite and not nn.utils.get_total_norm(self._live_grads().values()).isfinite()
        )
        if late:
            self._inject(late)
        self._clip()
        handed = self._grads(1 if unscaled else scale)

        kernels = Kernels()
        if not skip:
            with kernels if self.mode in ("foreach", "fused") else nullcontext():
                self.scaler.step(self.optimizer)
            self.scaler.update()
        skipped = skip or self.scaler.get_scale() < scale
        if self.scheduler and not skipped:
            self.scheduler.step()

        used = kernels.of_kind(self.mode)
        return StepResult(
            loss=sum(losses),
            output=to_numpy(torch.cat(outputs)),
            input_grads={
                name: to_numpy(torch.cat([each[name] for each in input_grads]) / scale)
                for name in input_grads[0]
            },
            grads=grads,
            handed_grads=handed,
            left_grads=self._grads(1),
            device=str(outputs[0].device),
            engaged=self.mode == "eager" or skipped or bool(used),
            evidence=", ".join(used)
            or ("" if self.mode == "eager" or skipped else f"no {self.mode} kernel ran"),
        )

    def _backward(self, batch: Batch, index: int) -> tuple[float, Tensor, dict[str, Any]]:
        micro = batch.micro_batches[index]
        tensors = {name: to_torch(array, self.device) for name, array in micro.arrays.items()}
        if self.case.layout == "channels-last":
            tensors["input"] = _laid_out(tensors["input"], self.case.layout)
        inputs = {name: tensors[name].requires_grad_() for name in micro.differentiable()}
        with autocast(self.case, self.device):
            output = self.network(tensors["input"], tensors)
            loss = mean_loss(self.case.loss, output, tensors["target"]) * micro.share
        self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        if batch.injection and batch.injection.micro_batch == index and not batch.injection.after_unscaling:
            self._inject(batch.injection)
        return loss.item(), output, {name: x.grad for name, x in inputs.items()}

    def _inject(self, injection: spec.Injection) -> None:
        grad = self._live_grads()[injection.param]
        grad += to_torch(spec.injected(injection, tuple(grad.shape)), self.device)

    def _clip(self) -> None:
        match self.case.clip:
            case spec.ClipNorm(limit):
                nn.utils.clip_grad_norm_(self.trainable.values(), limit)
            case spec.ClipValue(limit):
                nn.utils.clip_grad_value_(self.trainable.values(), limit)

    def _live_grads(self) -> dict[str, Tensor]:
        return {name: param.grad for name, param in self.params.items() if param.grad is not None}

    def _grads(self, scale: float) -> Arrays:
        return _arrays({name: grad / scale for name, grad in self._live_grads().items()})

    def _stateful(self) -> dict[str, Any]:
        parts = {"model": self.network, "optimizer": self.optimizer, "scaler": self.scaler}
        return parts | ({"scheduler": self.scheduler} if self.scheduler else {})

    def save(self, folder: Path) -> None:
        torch.save({name: part.state_dict() for name, part in self._stateful().items()}, folder / "step.pt")

    def load(self, folder: Path) -> None:
        saved = torch.load(folder / "step.pt", weights_only=True)
        for name, part in self._stateful().items():
            part.load_state_dict(saved[name])


def _build_scaler(scaler: spec.LossScaler | None, device: torch.device) -> torch.amp.GradScaler:
    if scaler is None:
        return torch.amp.GradScaler(device.type, enabled=False)
    factors = scaler.growth_factor, scaler.backoff_factor
    return torch.amp.GradScaler(device.type, scaler.scale, *factors, scaler.growth_interval)


def _laid_out(x: Tensor, layout: spec.Layout) -> Tensor:
    """The same values at other strides."""
    if layout == "channels-last" and x.ndim == 4:
        return x.contiguous(memory_format=torch.channels_last)
    if layout == "transposed" and x.ndim > 1:
        return x.mT.contiguous().mT
    if layout == "strided":
        return torch.stack([x, x], -1)[..., 0]
    return x


def _arrays(tensors: dict[str, Any]) -> Arrays:
    return {name: to_numpy(tensor) for name, tensor in tensors.items()}
