"""The training loop, in what Keras's backends have in common."""

from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import ops

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Array, Arrays, Batch, Case, MicroBatch, State, StepResult, param_shapes

from ..helpers import with_injections
from ..layers import joined, seed_of
from ..optimizers import schedule_counter
from ..unsupported import STRIDED_LAYOUTS, refuse_features
from .loop import Loop, Pass, Tensors
from .losses import build_loss
from .model import Network
from .optimizers import applications_per_step, build_optimizer
from .slots import StepCount, find_slots
from .variables import to_numpy, to_tensor

# What Keras does not have, by feature of the case. Its optimizers' signatures say the rest.
_MISSING = {
    "case.precision=tf32": "TF32 needs an NVIDIA GPU",
    **dict.fromkeys(STRIDED_LAYOUTS, "Keras's variables have no strides of their own"),
    "embedding.sparse": "Keras's embeddings have sparse gradients on TensorFlow only",
    "attention.rotary_base": "Keras's attention has no rotary embeddings",
    "rotary": "Keras has no rotary embeddings",
    "attend.soft_cap": "Keras's attention caps its scores on a TPU only",
    "experts": "Keras has no experts, and no grouped matrix product",
    "crossentropy.z_loss": "Keras's cross-entropy has no z-loss",
    "injection.after_unscaling": "LossScaleOptimizer unscales and steps in one call",
}
_POLICIES = {
    "float64": "float64",
    "float32": "float32",
    "bf16-autocast": "mixed_bfloat16",
    "fp16-autocast": "mixed_float16",
    "bf16": "bfloat16",
    "fp16": "float16",
}


class KerasTrainer:
    def __init__(self, case: Case, *, remedied: bool) -> None:
        refuse_features(_MISSING, case)
        make_loop = _loop_for(case)
        _set_precision(case)
        keras.utils.set_random_seed(seed_of(case))
        network = Network(case, remedied=remedied)
        self.dropouts = list(network.masks)
        self.case, self.model, self.weights = case, network.model, network.weights
        for name in param_shapes(case.model).keys() - case.trainable().keys():
            self.weights[name].variable.trainable = False
        self.remedied = remedied
        names = {id(mapped.variable): name for name, mapped in self.weights.items()}
        self.trainable = {names[id(variable)]: variable for variable in self.model.trainable_variables}
        self.optimizer, owners = build_optimizer(case, self.trainable, remedied=remedied)
        self.optimizer.build(self.model.trainable_variables)
        self.model.compile(self.optimizer, auto_scale_loss=False)  # so that it is saved
        self.slots = {name: find_slots(case, name, self.weights[name], o) for name, o in owners.items()}
        self.counts = [StepCount(owner) for owner in set(owners.values())]
        self.loop = make_loop(build_loss(case.loss, remedied=remedied), self.model, self.optimizer)

    def set_state(self, state: State) -> None:
        arrays = state.params | state.buffers
        for name, mapped in self.weights.items():
            mapped.variable.assign(mapped.to_keras(arrays[name]))
        if self.case.schedule:
            for count in self.counts:
                count.write(np.asarray(state.counters["schedule_step"]))
        for name, slots in state.slots.items():
            for slot, value in slots.items():
                self.slots[name][slot].write(value)
        if self.case.scaler:
            self.optimizer.dynamic_scale.assign(state.counters["loss_scale"])
            self.optimizer.step_counter.assign(int(state.counters["growth_tracker"]))

    def get_state(self) -> State:
        buffers = self._arrays({name: mapped.variable for name, mapped in self.weights.items()})
        params = {name: buffers.pop(name) for name in param_shapes(self.case.model)}
        slots = {name: {key: slot.read() for key, slot in held.items()} for name, held in self.slots.items()}
        counters = schedule_counter(float(x.read()) for x in self.counts) if self.case.schedule else {}
        if self.case.scaler:
            counters["loss_scale"] = self._loss_scale()
            counters["growth_tracker"] = float(to_numpy(self.optimizer.step_counter))
        return State(params, buffers, slots, counters)

    def train_step(self, batch: Batch) -> StepResult:
        if isinstance(loss := self.case.loss, spec.CrossEntropy) and not self.remedied:
            # Keras's mean is over labels, whatever their weights, so that is what micro-batches share by.
            batch = batch.shard(spec.CrossEntropy(ignore_index=loss.ignore_index), 0, 1)
        count = applications_per_step(self.case)  # Keras averages them, but shares are made to be summed
        gain, passes = self._loss_scale() * count, []
        total: Tensors = {}
        for micro, due in with_injections(batch):
            passes.append(self._backward(micro, micro.share * count))
            grads = self._prepared(passes[-1], due)
            total = {name: total[name] + g if total else g for name, g in grads.items()}
            received = self._arrays(total)
            if count > 1:
                self._apply(grads)
        skip = self.case.skip_nonfinite and not all(ops.all(ops.isfinite(g)) for g in total.values())
        if count == 1 and not skip:
            self._apply(total)

        def unscaled(x: Array) -> Array:
            return (x / gain).astype(x.dtype)

        shares = [micro.share for micro in batch.micro_batches]
        return StepResult(
            loss=sum(float(to_numpy(each.loss)) * share for each, share in zip(passes, shares, strict=True)),
            output=np.concatenate([to_numpy(each.output) for each in passes]),
            input_grads={
                name: unscaled(np.concatenate([to_numpy(each.input_grads[name]) for each in passes]))
                for name in passes[0].input_grads
            },
            masks=joined([dict(zip(self.dropouts, map(to_numpy, x.masks), strict=True)) for x in passes]),
            grads={name: unscaled(g) for name, g in received.items()},
            device=self.loop.device_of(passes[0].output),
        )

    def _backward(self, micro: MicroBatch, weight: float) -> Pass:
        others = {name: to_tensor(x) for name, x in micro.arrays.items()}
        inputs, target = {name: others.pop(name) for name in micro.differentiable()}, others.pop("target")
        factor = ops.convert_to_tensor(weight, keras.config.floatx())
        return self.loop.backward(inputs, others, target, factor)

    def _prepared(self, done: Pass, injection: spec.Injection | None) -> Tensors:
        grads = {name: g for name, g in zip(self.trainable, done.grads, strict=True) if g is not None}
        for name, g in grads.items():
            mapped = self.weights[name]
            if not mapped.used.all():  # what the spec lacks must not train: GRU's second bias
                grads[name] = ops.where(mapped.used, g, 0)
            if injection and injection.param == name:
                addend = mapped.to_keras(spec.injected(injection, mapped.shape))
                grads[name] = grads[name] + ops.convert_to_tensor(addend, mapped.variable.dtype)
        return grads

    def _apply(self, grads: Tensors) -> None:
        self.loop.apply([grads.get(name) for name in self.trainable])

    def _loss_scale(self) -> float:
        return float(to_numpy(self.optimizer.dynamic_scale)) if self.case.scaler else 1.0

    def _arrays(self, tensors: Tensors) -> Arrays:
        return {name: self.weights[name].from_keras(to_numpy(x)) for name, x in tensors.items()}

    def save(self, folder: Path) -> None:
        self.model.save_weights(folder / "step.weights.h5")

    def load(self, folder: Path) -> None:
        self.model.load_weights(folder / "step.weights.h5")


def _loop_for(case: Case) -> Callable[..., Loop]:
    """Imports only the framework that Keras runs on."""
    if keras.backend.backend() == "torch":
        from .torch_loop import TorchLoop

        return TorchLoop
    from .jax_loop import JaxLoop, prepare

    prepare(case)
    return JaxLoop


def _set_precision(case: Case) -> None:
    wide = case.precision == "float64"
    if hasattr(keras.config, "set_x64_mode"):
        keras.config.set_x64_mode("explicit_x64" if wide else "off")
    elif wide:
        raise Unsupported("before 3.16, Keras caps the results of its operations at 32 bits")
    keras.config.set_floatx("float64" if wide else "float32")
    keras.config.set_dtype_policy(_POLICIES[case.precision])
