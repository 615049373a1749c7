"""The training loop: two pure functions, and the state that is threaded through them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import serialization
from flax.training.dynamic_scale import DynamicScale
from jax.experimental.layout import Format, Layout
from msgspec.structs import replace

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import PRECISIONS, Arrays, Batch, Case, State, StepResult

from ..components import Component
from ..layers import seed_of
from .arithmetic import set_precision
from .average import Average, averaged
from .backward import DeviceBatch, Objective, Pass, backward
from .batches import addends, own_rows, to_devices
from .device import device_name, make_room
from .evidence import Evidence, examine, kernels
from .layouts import flax_axes, from_flax, memory_order, to_flax
from .lbfgs import read_history, write_history
from .sharding import make_plan, seen_by
from .slots import read_counters, read_slots, write_state
from .update import Snapshots, passes_per_step, transformation, update

# Compiled apart, so that the many cases that share a model also share its backward pass.
# JAX keeps the traces: after patching Flax or Optax in this process, call jax.clear_caches().
jitted_backward = jax.jit(backward, static_argnames="objective")
jitted_update = jax.jit(update, static_argnames=("case", "plan", "component"))
jitted_average = jax.jit(averaged, static_argnames="ema")


class TrainState(NamedTuple):
    params: dict[str, Any]
    buffers: dict[str, Any]
    opt_state: Any
    scaler: DynamicScale | None
    average: Average | None


class JaxTrainer:
    def __init__(self, case: Case, mode: str, device: str) -> None:
        self.case = replace(case, name="", seed=0)  # it is a key to compiled programs
        self.plan = make_plan(mode, case.model, device)
        on_cudnn = case.kernel == "cudnn-attention" and device_name(self.plan.devices[0]).startswith("cuda")
        self.objective = Objective(self.plan, case.loss, PRECISIONS[case.precision].output, on_cudnn)
        self.optimizer: Component | None = None  # in place of Optax's
        self.backward: Callable[..., Any] = partial(jitted_backward, self.objective)
        self.update: Callable[..., Any] = partial(jitted_update, self.case, self.plan, None)
        self.key = jax.random.PRNGKey(seed_of(case)) if "dropout" in spec.features(case) else None
        self.axes = flax_axes(case.model)
        self.evidence: Evidence | None = None
        self.results: list[StepResult] = []
        self.products = set_precision(case, mode, self.plan.devices[0])
        make_room((self.case, mode))

    def set_state(self, state: State) -> None:
        self._place(self._translated(state))

    def get_state(self) -> State:
        return self._state_on(0)

    def rank_states(self) -> Sequence[State]:
        return [self._state_on(rank) for rank in range(len(self.plan.devices))]

    def rank_results(self) -> Sequence[StepResult]:
        return self.results

    def train_step(self, batch: Batch) -> StepResult:
        case, plan, count = self.case, self.plan, passes_per_step(self.case)
        shards = [batch.shard(case.loss, index, plan.shards) for index in range(plan.shards)]
        if not all(micro.share for shard in shards for micro in shard.micro_batches):
            raise Unsupported(
                f"the batch has too few labelled rows for {plan.shards} devices with a loss each"
            )
        batches, passes = to_devices(plan, shards, count), []
        if self.key is not None:
            self.key, *keys = jax.random.split(self.key, 1 + len(batches))
            batches = [micro._replace(key=np.asarray(key)) for micro, key in zip(batches, keys, strict=True)]
        for index in range(count):
            early, late = addends(case, batch.injection, index, count)
            try:
                seen, snapshots = self._advance(batches[index::count], early, late)
            except ValueError as error:
                if "would be flushed to zero" in str(error):
                    raise Unsupported("Optax refuses an eps that is too small for float16") from error
                raise
            passes.append(seen)
        self.results = [self._result_on(rank, shards, passes, snapshots) for rank in range(len(plan.devices))]
        return self.results[0]

    def save(self, folder: Path) -> None:
        (folder / "state.msgpack").write_bytes(serialization.to_bytes((self.state, self.key)))

    def load(self, folder: Path) -> None:
        saved = (folder / "state.msgpack").read_bytes()
        state, self.key = serialization.from_bytes((self._translated(_blank(self.case)), self.key), saved)
        self._place(state)

    def _advance(self, batches: list[DeviceBatch], early: Arrays, late: Arrays) -> tuple[Pass, Snapshots]:
        """One backward pass and one call of the optimizer, which may only be accumulating."""
        params, buffers, opt_state, scaler, average = self.state
        of_backward = (params, buffers, scaler, batches, early)
        with jax.disable_jit() if self.plan.mode == "eager" else nullcontext():
            seen: Pass = _finished(self.backward(*of_backward))
            of_update = (params, opt_state, seen.grads, seen.finite, late)
            new_params, new_opt_state, snapshots = _finished(self.update(*of_update))
            if self.case.ema:
                average = _finished(
                    jitted_average(self.case.ema, average, new_params, new_opt_state, seen.finite)
                )
        self._place(TrainState(new_params, seen.buffers, new_opt_state, seen.scaler, average))
        self.evidence = self.evidence or self._examine(seen, of_backward, of_update)
        return seen, snapshots

    def _examine(self, seen: Pass, of_backward: tuple[Any, ...], of_update: tuple[Any, ...]) -> Evidence:
        params, _, _, (batch, *_), _ = of_backward
        lower = partial(jitted_backward.lower, self.objective, *of_backward)
        evidence = examine(self.plan, bool(seen.traced), lower, params, batch.inputs | batch.others)
        if self.case.kernel != "any" and seen.traced:
            evidence &= kernels(lower(), cudnn_attention=self.objective.on_cudnn)
        return evidence

    def _translated(self, state: State) -> TrainState:
        params, averages = (
            {name: to_flax(x, self.axes[name]) for name, x in each.items()}
            for each in (state.params, state.averages)
        )
        # Each shard starts from the same statistics. Flax counts no batches, so that scalar is dropped.
        buffers = {name: np.tile(x, self.plan.shards) for name, x in state.buffers.items() if x.ndim}
        case, remedied = self.case, self.plan.remedied
        fresh = transformation(case, self.optimizer, remedied=remedied).init(params)
        opt_state = write_history(case, write_state(case, fresh, state, self.optimizer), state)
        scaler = _scaler(case.scaler, state.counters, remedied) if case.scaler else None
        average = Average(averages, np.int32(state.counters["ema_updates"])) if case.ema else None
        return TrainState(params, buffers, opt_state, scaler, average)

    def _place(self, state: TrainState) -> None:
        plan = self.plan
        params, opt_state, scaler, average = plan.place(
            (state.params, state.opt_state, state.scaler, state.average), plan.weight_split
        )
        for name, x in params.items():
            if order := memory_order(self.case.layout, x.ndim):
                params[name] = jax.device_put(x, Format(Layout(order), x.sharding))
        buffers = plan.place(state.buffers, plan.buffer_split)
        self.state = TrainState(params, buffers, opt_state, scaler, average)

    def _state_on(self, rank: int) -> State:
        params, buffers, opt_state, scaler, average = seen_by(self.plan.devices[rank], self.state)
        shards, counters = self.plan.shards, read_counters(self.case, opt_state, self.optimizer)
        if scaler is not None:
            counters |= {"loss_scale": float(scaler.scale), "growth_tracker": float(scaler.fin_steps)}
        own_buffers = {name: np.split(x, shards)[rank % shards] for name, x in buffers.items()}
        slots = read_slots(self.case, opt_state, self.optimizer) | read_history(self.case, opt_state, params)
        counters |= {"ema_updates": float(average.updates)} if average else {}
        averages = self._canonical(average.weights if average else {})
        return State(self._canonical(params), own_buffers, slots, counters, averages=averages)

    def _result_on(
        self, rank: int, shards: list[Batch], passes: list[Pass], snapshots: Snapshots
    ) -> StepResult:
        assert self.evidence
        device, index = self.plan.devices[rank], rank % len(shards)
        losses = seen_by(device, [seen.losses for seen in passes])
        outputs = seen_by(device, [output for seen in passes for output in seen.outputs])
        input_grads = seen_by(device, [grads for seen in passes for grads in seen.input_grads])
        masks = seen_by(device, [kept for seen in passes for kept in seen.masks])
        grads = seen_by(device, snapshots)
        return StepResult(
            loss=sum(float(loss[index]) for loss in losses) / len(passes),
            output=own_rows(outputs, shards, index),
            input_grads=jax.tree.map(
                lambda *per_micro_batch: own_rows(per_micro_batch, shards, index).astype(float) / len(passes),
                *input_grads,
            ),
            masks=jax.tree.map(lambda *per_micro_batch: own_rows(per_micro_batch, shards, index), *masks),
            grads=self._canonical(grads["received"]),
            handed_grads=self._canonical(grads["handed"]),
            device=device_name(device),  # `seen_by` found a shard of each array on it
            products=self.products,
            engaged=self.evidence.engaged,
            evidence=self.evidence.text,
            shard=(index, len(shards)),
        )

    def _canonical(self, arrays: Arrays) -> Arrays:
        return {name: from_flax(x, self.axes[name]) for name, x in arrays.items()}


def _finished(results: Any) -> Any:
    """The collectives of two programs in flight at once can starve each other of CPU threads."""
    return jax.block_until_ready(results)  # type: ignore[no-untyped-call]


def _scaler(settings: spec.LossScaler, counters: dict[str, float], remedied: bool) -> DynamicScale:
    # As arrays, they have the same types before and after a step, so one program serves both.
    scale: Any = np.float64(counters["loss_scale"])
    clean_steps: Any = np.int32(counters["growth_tracker"])
    interval = settings.growth_interval - 1 if remedied else settings.growth_interval
    return DynamicScale(settings.growth_factor, settings.backoff_factor, interval, clean_steps, scale)


def _blank(case: Case) -> State:
    """Flax restores a checkpoint into a state of the same structure."""
    dtype = spec.numpy_dtype(PRECISIONS[case.precision].weights)
    params, buffers = (
        {name: np.zeros(shape, dtype) for name, shape in shapes(case.model).items()}
        for shapes in (spec.param_shapes, spec.buffer_shapes)
    )
    counters = dict.fromkeys(("schedule_step", "loss_scale", "growth_tracker", "ema_updates"), 0.0)
    return State(params, buffers, counters=counters, averages=params)
