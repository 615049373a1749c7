"""The training loop, as MLX's documentation writes it."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.optimizers.optimizers import clip_grad_norm
from mlx.utils import tree_flatten, tree_unflatten

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Arrays, Batch, Case, State, StepResult, param_shapes

from ..graphs import refuse_resumed_dropout
from ..helpers import Pass, step_result, with_injections
from ..layers import joined as joined_arrays
from ..layers import seed_of
from ..optimizers import schedule_counter
from ..unsupported import refuse_features
from .arrays import Tensors, kernel_axes, laid_out, to_mlx, to_numpy
from .compiling import Compiled
from .losses import mean_loss
from .model import Network
from .optimizers import Slots, build_groups, joined, write_step

# What MLX does not have, by feature of the case. Its optimizers' signatures say the rest.
_MISSING = {
    "case.precision=tf32": "MLX has no TF32 on the CPU",
    "case.precision=bf16-autocast": "MLX has no automatic mixed precision",
    "case.precision=fp16-autocast": "MLX has no automatic mixed precision",
    "lossscaler": "MLX has no loss scaler",
    "attend.soft_cap": "MLX's attention has no cap on its scores",
    "crossentropy.z_loss": "MLX's cross-entropy has no z-loss",
    "embedding.sparse": "MLX has no sparse gradients",
    "maxpool.ceil_mode": "MLX's pooling has no ceil mode",
    "avgpool.ceil_mode": "MLX's pooling has no ceil mode",
}


class MLXTrainer:
    def __init__(self, case: Case, *, compiled: bool, remedied: bool) -> None:
        refuse_features(_MISSING, case)
        if "experts" in spec.features(case) and case.precision != "float32":
            raise Unsupported("on the CPU, MLX's gather_mm takes float32 only")
        refuse_resumed_dropout(case, "MLX has no call that restores its generator")
        self.case, self.compiled = case, compiled
        self.groups = build_groups(case, remedied=remedied)
        self.network, self.axes = Network(case.model, remedied=remedied), kernel_axes(case.model)
        self.module, self.paths = self.network.module, self.network.paths
        self.module.set_dtype(getattr(mx, spec.PRECISIONS[case.precision].weights))
        for name in param_shapes(case.model).keys() - case.trainable().keys():
            self.network.freeze(name)
        owners = {self.paths[name]: self.groups[case.optimizer_for(name)] for name in case.trainable()}
        self.optimizer = joined(list(self.groups.values()), owners)
        self.optimizer.init(self.module.trainable_parameters())
        mx.random.seed(seed_of(case))
        self._prepare()

    def _prepare(self) -> None:
        """Again after loading, since a compiled function holds on to the optimizer's old state."""
        self.backward: Callable[..., Any] = self._backward
        self.update: Callable[..., Any] = self._update
        if self.compiled:
            self.backward = Compiled(self._backward, [self.module.state, mx.random.state])
            self.update = Compiled(self._update, [self.module.state, self.optimizer.state])

    def set_state(self, state: State) -> None:
        arrays = (state.params | state.buffers).items()
        self._load({name: to_mlx(x, self.axes.get(name)) for name, x in arrays if name in self.paths})
        if self.case.schedule:
            for group in self.groups.values():
                write_step(group, int(state.counters["schedule_step"]))
        for name, slots in state.slots.items():
            for slot, value in slots.items():
                self._slots(name).write(slot, value)

    def _slots(self, name: str) -> Slots:
        o = self.case.optimizer_for(name)
        return Slots(self.groups[o], type(o), self.paths[name], self.axes.get(name))

    def _load(self, tensors: Tensors) -> None:
        weights = dict(tree_flatten(self.module.parameters()))  # with those that the spec lacks
        weights |= {self.paths[name]: laid_out(x, self.case.layout) for name, x in tensors.items()}
        self.module.load_weights(list(weights.items()))
        mx.eval(self.module.state)

    def get_state(self) -> State:
        buffers = self._arrays(self._named(self.module.parameters()))
        params = {name: buffers.pop(name) for name in param_shapes(self.case.model)}
        slots = {
            name: {key: self._slots(name).read(key).reshape(slot.shape or ()) for key, slot in wanted.items()}
            for name, wanted in self.case.slots().items()
        }
        counts = (group.step.item() for group in self.groups.values())
        return State(params, buffers, slots, schedule_counter(counts) if self.case.schedule else {})

    def train_step(self, batch: Batch) -> StepResult:
        injection, passes, masks = batch.injection, [], []
        grads: Tensors = {}
        for micro, due in with_injections(batch):
            tensors = {name: to_mlx(x) for name, x in micro.arrays.items()}
            inputs = {name: tensors.pop(name) for name in micro.differentiable()}
            share = mx.array(micro.share, mx.float64 if self.case.precision == "float64" else mx.float32)
            (loss, output, kept), (new, input_grads) = self.backward(inputs, tensors, share)
            grads = {name: grads[name] + g if grads else g for name, g in self._named(new).items()}
            if due:
                grads = self._injected(grads, due)
            mx.eval(loss, output, kept, grads, input_grads, self.module.state)
            passes.append(Pass(loss.item(), to_numpy(output), self._arrays(input_grads)))
            masks.append({name: to_numpy(x) for name, x in kept.items()})

        received, handed, left = self._arrays(grads), None, None
        if not self.case.skip_nonfinite or all(mx.isfinite(g).all().item() for g in grads.values()):
            if injection and injection.after_unscaling:
                grads = self._injected(grads, injection)
            grads = self._clipped(grads)
            handed = self._arrays(grads)
            self.update(tree_unflatten([(self.paths[name], g) for name, g in grads.items()]))
            mx.eval(self.module.state, self.optimizer.state)
            left = self._arrays(grads)

        engaged, evidence = self._evidence()
        device = mx.default_device().type.name  # MLX's arrays belong to no device, but its operations do
        return step_result(
            passes,
            received,
            device,
            masks=joined_arrays(masks),
            handed_grads=handed,
            left_grads=left,
            engaged=engaged,
            evidence=evidence,
        )

    def _backward(self, inputs: Tensors, others: Tensors, share: mx.array) -> Any:
        # nn.value_and_grad does just this, but has no gradients for the inputs.
        def objective(params: Any, inputs: Tensors) -> tuple[mx.array, mx.array, Tensors]:
            self.module.update(params)
            output = self.network(inputs | others)
            loss = reduce(mx.add, self.network.penalties, mean_loss(self.case.loss, output, others["target"]))
            return loss * share, output, self.network.masks

        return mx.value_and_grad(objective, argnums=(0, 1))(self.module.trainable_parameters(), inputs)

    def _update(self, grads: Any) -> None:
        self.optimizer.update(self.module, grads)

    def _clipped(self, grads: Tensors) -> Any:
        match self.case.clip:
            case spec.ClipNorm(limit):
                return clip_grad_norm(grads, limit)[0]  # type: ignore[no-untyped-call]
            case spec.ClipValue(limit):
                return {name: mx.clip(g, -limit, limit) for name, g in grads.items()}
        return grads

    def _injected(self, grads: Tensors, injection: spec.Injection) -> Tensors:
        g = grads[injection.param]
        return grads | {injection.param: g + to_mlx(spec.injected(injection, g.shape)).astype(g.dtype)}

    def _evidence(self) -> tuple[bool, str]:
        if not (isinstance(self.backward, Compiled) and isinstance(self.update, Compiled)):
            return True, ""
        passes, update = self.backward.kernels, self.update.kernels
        if not passes or update == 0:  # None: every update so far was skipped
            return False, "mx.compile fused no kernel; on the CPU it needs g++"
        return True, f"{passes} fused kernels in forward and backward, {update or 0} in the update"

    def _named(self, tree: Any) -> Tensors:
        found = dict(tree_flatten(tree))
        return {name: found[path] for name, path in self.paths.items() if path in found}

    def _arrays(self, tensors: Tensors) -> Arrays:
        return {name: to_numpy(x, self.axes.get(name)) for name, x in tensors.items()}

    def save(self, folder: Path) -> None:
        self.module.save_weights(str(folder / "model.safetensors"))
        mx.save_safetensors(str(folder / "optimizer.safetensors"), dict(tree_flatten(self.optimizer.state)))

    def load(self, folder: Path) -> None:
        self._load(self._named(mx.load(str(folder / "model.safetensors"))))
        saved: Any = mx.load(str(folder / "optimizer.safetensors"))
        mx.eval(saved)  # loading is lazy, and the folder need not outlast this call
        self.optimizer.state = tree_unflatten(saved)
        self._prepare()
