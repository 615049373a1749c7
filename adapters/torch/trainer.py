"""The training loop, as PyTorch's documentation writes it. A strategy decides how it is executed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from conformance import spec
from conformance.adapter import InputError, Unsupported
from conformance.spec import Array, Arrays, Batch, Case, State, StepResult, param_shapes

from ..layers import joined, seed_of
from ..optimizers import schedule_counter
from .arithmetic import autocast, narrowed_products, set_precision, switched, weight_dtype
from .average import Average
from .device import placed_like, to_arrays, to_numpy, to_torch
from .dropout import Dropout, Generator
from .evidence import Evidence, Phase, Watch, combined
from .execution import Strategy
from .experts import Experts
from .group import gather
from .kernels import TARGETS, chosen, what_ran
from .losses import mean_loss
from .model import Network, Tensors, build_network, called_layers, tie_weights
from .optimizers import build_optimizer, build_scheduler, by_kind, load_slots, read_slots, state_of
from .unsupported_errors import as_unsupported

_SCALER_KEYS = {"loss_scale": "scale", "growth_tracker": "_growth_tracker"}  # in its state dict


class _Pass(NamedTuple):
    """One micro-batch on one rank."""

    loss: float
    output: Array
    input_grads: Arrays
    masks: Arrays
    device: str


class TorchTrainer:
    @as_unsupported()
    def __init__(self, case: Case, strategy: Strategy, device: str) -> None:
        self.case, self.device = case, torch.device(device)
        set_precision(case, self.device)
        self.network, paths = self._build_network()
        self.network.to(self.device, weight_dtype(case))
        tie_weights(self.network)  # a move to XLA or a vendor's device makes new parameters
        trainable = case.trainable()
        for name in param_shapes(case.model):
            param = self.network.get_parameter(paths[name]).requires_grad_(name in trainable)
            param.data = _laid_out(param.data, case.layout)
        self.average = Average(self.network, paths, case, strategy) if case.ema else None
        self.execution = strategy(self.network, case)
        called = list(called_layers(self.network))
        self.dropouts = [module for module in called if isinstance(module, Dropout)]
        self.balanced = [module for module in called if isinstance(module, Experts) and module.spec.balance]
        self.generator = Generator(self.device)
        if self.dropouts:
            torch.manual_seed(seed_of(case, self.execution.shard[0]))

        tensors = self.network.state_dict(keep_vars=True)  # only now: a strategy may replace them
        named = {name: tensors[path] for name, path in paths.items()}
        self.params = {name: x for name, x in named.items() if isinstance(x, nn.Parameter)}
        self.buffers = {name: x for name, x in named.items() if name not in self.params}
        self.trainable = {name: self.params[name] for name in trainable}
        self.optimizers = self._build_optimizers()
        self.schedulers = [build_scheduler(case.schedule, each) for each in self.optimizers if case.schedule]
        self.scaler = _build_scaler(case.scaler, self.device)
        self.loss = self._build_loss()
        self.forward = self.execution.wrap_forward(self._forward)
        for optimizer in self.optimizers:  # the scaler calls `step` itself, so the wrapper takes its place
            optimizer.step = self.execution.wrap_update(optimizer.step)  # type: ignore[method-assign]

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Where there is only one."""
        (optimizer,) = self.optimizers
        return optimizer

    def set_state(self, state: State) -> None:
        with torch.no_grad():
            for name, array in (state.params | state.buffers).items():
                tensor = (self.params | self.buffers)[name]
                tensor.copy_(placed_like(tensor, array))
        if state.slots:
            self._load_slots(state.slots)
        if self.average:
            self.average.write(state)
        for scheduler in self.schedulers:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of a schedule that moves before the optimizer
                while scheduler.last_epoch < state.counters["schedule_step"]:
                    scheduler.step()
        if self.case.scaler:
            counters = {key: state.counters[name] for name, key in _SCALER_KEYS.items()}
            self.scaler.load_state_dict(self.scaler.state_dict() | counters)

    def get_state(self) -> State:
        counters = schedule_counter(scheduler.last_epoch for scheduler in self.schedulers)
        if self.case.scaler:
            counters |= {name: self.scaler.state_dict()[key] for name, key in _SCALER_KEYS.items()}
        state = State(to_arrays(self.params), to_arrays(self.buffers), self._read_slots(), counters)
        return self.average.added_to(state) if self.average else state

    @as_unsupported()
    def train_step(self, batch: Batch) -> StepResult:
        with switched(self.case, self.execution), chosen(self.case, self.device):
            return self._step(batch)

    def _step(self, batch: Batch) -> StepResult:
        watch = Watch(self.execution.signs, self._phases_of_kernels(), on_cuda=self.device.type == "cuda")
        shard = self.execution.shard
        batch = own_rows(batch, self.case, *shard)
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        scale = self.scaler.get_scale()
        passes = [self._backward(batch, index, watch) for index in range(len(batch.micro_batches))]
        grads = self._grads(scale)
        handed = self._update(batch.injection, sum(each.loss for each in passes), watch)

        device = passes[0].device
        if self.execution.coupled:  # no rank's rows can be judged alone, so each reports the whole batch
            passes, shard = [each for micro in zip(*gather(passes), strict=True) for each in micro], (0, 1)
        evidence = combined(self._evidence(watch))
        losses, outputs, input_grads, masks, _ = zip(*passes, strict=True)
        return StepResult(
            loss=sum(losses),
            output=np.concatenate(outputs),
            input_grads=joined(input_grads),
            masks=joined(masks),
            grads=grads,
            handed_grads=handed,
            left_grads=self._grads(1),
            device=device,
            products=narrowed_products(self.case, self.device),
            engaged=evidence.holds,
            evidence=evidence.text,
            shard=shard,
        )

    # A trainer with a component swapped in overrides some of the methods from here to `_evidence`.

    def _build_network(self) -> tuple[Network, dict[str, str]]:
        return build_network(self.case)

    def _build_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        return mean_loss(self.case.loss, self.device, weight_dtype(self.case))

    def _build_optimizers(self) -> list[torch.optim.Optimizer]:
        return [build_optimizer(self.case, own, self.execution) for own in by_kind(self.case, self.trainable)]

    def _load_slots(self, slots: dict[str, Arrays]) -> None:
        for optimizer in self.optimizers:
            load_slots(self.case, optimizer, self.trainable, slots)

    def _read_slots(self) -> dict[str, Arrays]:
        found = (read_slots(self.case, optimizer, self.trainable) for optimizer in self.optimizers)
        return {name: held for slots in found for name, held in slots.items()}

    def _phases_of_kernels(self) -> tuple[Phase, ...]:
        return (TARGETS[self.case.kernel].phase,) if self.case.kernel in TARGETS else ()

    def _evidence(self, watch: Watch) -> Iterator[Evidence]:
        yield max(map(self.execution.inspect, self.optimizers))  # one that shows the mode is enough
        yield from watch.evidence()
        target = TARGETS.get(self.case.kernel)
        if target and target.phase in watch.events:
            events = watch.events[target.phase]
            yield what_ran(self.case.kernel, self.device, events, owed=self.execution.owes_kernel)

    def _forward(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensors]:
        """The output, the loss and the dropout masks."""
        with autocast(self.case, self.device):
            output, loss = self.execution.objective(self.execution.model, self.loss, tensors)
        masks = {module.spec.name: module.kept for module in self.dropouts}
        return output, sum((module.penalty for module in self.balanced), loss), masks

    def _backward(self, batch: Batch, index: int, watch: Watch) -> _Pass:
        micro, ranks = batch.micro_batches[index], self.execution.shard[1]
        tensors = {name: to_torch(array, self.device) for name, array in micro.arrays.items()}
        if self.case.layout == "channels-last":
            tensors["input"] = _laid_out(tensors["input"], self.case.layout)
        inputs = {name: tensors[name].requires_grad_() for name in micro.differentiable()}
        with self.execution.around_pass(micro is batch.micro_batches[-1]):
            with watch("forward"):
                output, loss, masks = self.forward(tensors)
            loss = loss * micro.share
            with watch("backward"):
                # The engine takes the mean over ranks, but shares are made to be summed.
                self.scaler.scale(loss * ranks).backward()
        if batch.injection and batch.injection.micro_batch == index and not batch.injection.after_unscaling:
            self._inject(batch.injection)
        scale = self.scaler.get_scale() * ranks
        input_grads = {name: to_numpy(x.grad / scale) for name, x in inputs.items() if x.grad is not None}
        return _Pass(loss.item(), to_numpy(output), input_grads, to_arrays(masks), str(output.device))

    def _update(self, injection: spec.Injection | None, loss: float, watch: Watch) -> Arrays:
        """Returns the gradients that the optimizer was handed."""
        scale = self.scaler.get_scale()
        late = injection if injection and injection.after_unscaling else None
        # Unless the gradients are needed sooner, unscaling is left to `step`: fused kernels do it themselves.
        unscaled = bool(self.case.clip or late or not self.case.scaler)
        for optimizer in self.optimizers if unscaled else ():
            self.scaler.unscale_(optimizer)
        checks = self.case.skip_nonfinite and not self.case.scaler  # a scaler does that itself
        dense = (grad.to_dense() for grad in self._live_grads().values())
        skip = checks and not nn.utils.get_total_norm(dense).isfinite()
        if late:
            self._inject(late)
        self._clip()
        handed = self._grads(1 if unscaled else scale)
        if not skip:
            # L-BFGS wants a closure, and in one iteration calls it only for the gradients that are there.
            closure = (lambda: loss,) if isinstance(self.case.optimizer, spec.LBFGS) else ()
            with (
                nullcontext() if all(map(self.execution.shows_no_sign, self.optimizers)) else watch("update")
            ):
                for optimizer in self.optimizers:
                    self.scaler.step(optimizer, *closure)
            self.scaler.update()
        if skip or self.scaler.get_scale() < scale:
            if "fused" not in self.execution.switches:
                watch.forget("update")
            return handed
        for scheduler in self.schedulers:
            scheduler.step()
        if self.average:
            self.average.model.update_parameters(self.network)
        return handed

    def _inject(self, injection: spec.Injection) -> None:
        grad = self._live_grads()[injection.param]
        added = placed_like(grad, spec.injected(injection, tuple(grad.shape)))
        grad += added.to_sparse(grad.sparse_dim()) if grad.is_sparse else added

    def _clip(self) -> None:
        match self.case.clip:
            case spec.ClipNorm(limit):
                nn.utils.clip_grad_norm_(self.trainable.values(), limit)
            case spec.ClipValue(limit):
                nn.utils.clip_grad_value_(self.trainable.values(), limit)

    def _live_grads(self) -> dict[str, Tensor]:
        return {name: param.grad for name, param in self.params.items() if param.grad is not None}

    def _grads(self, scale: float) -> Arrays:
        return to_arrays({name: grad / scale for name, grad in self._live_grads().items()})

    def _stateful(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"model": self.network, "scaler": self.scaler}
        parts |= {f"optimizer {index}": each for index, each in enumerate(self.optimizers)}
        parts |= {f"scheduler {index}": each for index, each in enumerate(self.schedulers)}
        parts |= {"generator": self.generator} if self.dropouts else {}
        return parts | ({"average": self.average.model} if self.average else {})

    def save(self, folder: Path) -> None:
        """Each rank has a folder of its own, and saves its own shards."""
        torch.save({name: state_of(part) for name, part in self._stateful().items()}, folder / "step.pt")

    def load(self, folder: Path) -> None:
        saved = torch.load(folder / "step.pt", weights_only=True)
        for name, part in self._stateful().items():
            part.load_state_dict(saved[name])


def own_rows(batch: Batch, case: Case, rank: int, ranks: int) -> Batch:
    shards = [batch.shard(case.loss, each, ranks) for each in range(ranks)]
    # Every rank looks at all the shards, so that all of them refuse together.
    if ranks > 1 and not all(micro.share for shard in shards for micro in shard.micro_batches):
        raise Unsupported(f"the batch has too few labelled rows for {ranks} data-parallel ranks")
    fewest = min(len(micro.arrays["input"]) for micro in shards[-1].micro_batches)
    try:
        spec.output_shape(case.model, (fewest, *case.data.shape[1:]))
    except InputError as error:
        raise Unsupported(f"the batch has too few rows for {ranks} data-parallel ranks: {error}") from None
    return shards[rank]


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
        return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]
    return x
