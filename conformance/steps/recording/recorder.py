"""`conformance.record`"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conformance import frameworks
from conformance.errors import InputError, unknown
from conformance.frameworks.trees import Leaf, array_leaves
from conformance.frameworks.watcher import Activation, WatchedStep, Watcher, optax_slots
from conformance.spec.record import prefixed
from conformance.steps.recording.batches import Fingerprint, fingerprints
from conformance.steps.recording.handed import loss_tensor, profiles, tensors_of, ties
from conformance.steps.recording.settings import UpdateSettings, stated
from conformance.steps.recording.stored import FORMAT, TWIN, RecordingManifest, StepNotes
from conformance.steps.recording.twin import write_twin
from conformance.steps.recording.writer import RecordingWriter, replacing
from conformance.tensors.arrays import is_instance, loaded, real_tensor
from conformance.tensors.names import without_wrappers
from conformance.tensors.tensor import Tensors, from_array
from conformance.tensors.values import divided, is_zero

_CAPTURED = re.compile(r"^intermediates\.|\.__call__\.0$")  # what Flax's capture_intermediates adds to a name


@contextmanager
def record(
    folder: str | os.PathLike[str],
    model: object = None,
    optimizer: object = None,
    *,
    params: object = None,
    buffers: object = None,
    opt_state: object = None,
    settings: Mapping[str, Any] | None = None,
    activations: bool = False,
) -> Iterator["Recorder"]:
    """Records the steps of a training loop for `compare`, without changing what they compute.

    Use it in a `with` block, and report each step to the `Recorder` that it gives.

    Args:
        folder: New, empty, or holding a recording, which is replaced only if the block succeeds.
        model: A PyTorch, MegEngine or Flax NNX module. Give either this or `params`.
        optimizer: The model's. Its state is read and, in PyTorch and MegEngine, its settings.
        params: A tree of the starting parameters.
        buffers: With `params`: a tree of the state that no gradient moves, such as running statistics.
        opt_state: Optax's state at the start, if it has taken steps.
        settings: What cannot be read from an optimizer, as in `{"clip_norm": 1.0}` or
            `{"optimizer": "adamw", "lr": 1e-3}`. A value may be a function of the number of steps done.
        activations: Hook a PyTorch or MegEngine module, so that the first layer that diverges is named.
    """
    if (model is None) == (params is None) or (model is not None and buffers is not None):
        raise InputError("record takes either a model, or params= and buffers=")
    watcher = _watcher(model, optimizer)
    with replacing(Path(folder)) as writer, ExitStack() as hooks:
        watcher.attach(hooks, activations=activations)
        run = Recorder(writer, watcher, settings or {}, params, buffers, opt_state)
        yield run
        run._finish()


class Recorder:
    """A recording under way. Each step goes to disk as it is reported."""

    def __init__(
        self,
        writer: RecordingWriter,
        watcher: Watcher,
        settings: Mapping[str, Any],
        params: object = None,
        buffers: object = None,
        opt_state: object = None,
    ) -> None:
        self._watcher, self._settings = watcher, settings
        self._given = without_wrappers(
            (x.name, x.value) for tree in (params, buffers) for x in array_leaves(tree)
        )
        found, self._buffers = self._read(params, buffers)
        self._ties = ties(found | self._buffers) if watcher.model is not None else {}
        self._params = tuple(name for name in found if name not in self._ties)
        if not any(found[name].size for name in self._params):
            raise InputError("record: there are no parameters")
        for name in found.keys() & self._buffers.keys():
            raise InputError(f"record: {name!r} names both a parameter and a buffer")
        start = self._untied(found | self._buffers)
        self._shapes = {name: tensor.shape for name, tensor in start.items()}
        self._stated = stated(settings, self._params, 0)
        self._steps: list[StepNotes] = []
        self._finished = False
        self._has_gap = False
        slots = watcher.slots(self._params) | optax_slots(opt_state, self._params)
        is_fresh = all(map(is_zero, slots.values()))
        self._writer = writer
        self._writer.write("weights", 0, start)
        generators = prefixed("generator", watcher.generators())
        self._writer.write("step", 0, generators | prefixed("slot", {} if is_fresh else slots))

    def step(
        self,
        *,
        loss: Any,
        batch: object = None,
        grads: object = None,
        params: object = None,
        buffers: object = None,
        opt_state: object = None,
        activations: object = None,
    ) -> None:
        """Reports one finished optimizer step, with all its micro-batches.

        Args:
            loss: One number.
            batch: The step's data, to tell other data from another model. None of its values is stored.
            grads: A tree of the gradients before clipping. A PyTorch or MegEngine model needs none.
            params: The parameters after the step, if `record` was given `params`.
            buffers: The buffers after the step, if `record` was given `buffers`.
            opt_state: Optax's state after the step, so that its moments are checked too.
            activations: Outputs by module name, as Flax's `capture_intermediates` gives them.
        """
        if self._finished:
            raise InputError("step: the recording has ended; call it inside the `with` block")
        self._require_no_gap()
        seen = self._watcher.take()
        if seen.updates > 1:
            raise InputError(f"step: the optimizer stepped {seen.updates} times; call it after each of them")
        if grads is not None:
            seen.grads = {}
            for name, grad in self._checked("grads", tensors_of(grads)).items():
                seen.keep(name, grad)
        for name in seen.grads.keys() & self._buffers.keys():
            raise InputError(f"step: in grads, {name!r} is a buffer")
        if not seen.grads:
            raise InputError("step: no gradients; pass grads=, or run backward inside the `with` block")
        if activations is not None:
            seen.outputs = {_CAPTURED.sub("", name): x for name, x in profiles(activations).items()}
            seen.activations = {name: Activation(name) for name in seen.outputs}
        weights = self._weights_after(params, buffers)
        extras = {"loss": loss_tensor(loss), **prefixed("slot", optax_slots(opt_state, self._params))}
        self._write(seen, weights, extras, fingerprints(batch))

    def float64(self, step: Callable[..., object], /, *arguments: Any, **options: Any) -> None:
        """For PyTorch and JAX: measures the bound that `compare` judges by. Only the reference needs it.

        Call it before the first step. It takes that step in float64, and several times with noise of the
        size of rounding. The training is not changed.

        Args:
            step: The function that takes the training step.
            *arguments: Passed to it, such as the first batch. With JAX, the trees that `record` was given.
            **options: Passed to it by name.
        """
        if self._steps or self._watcher.seen.grads:
            raise InputError("float64: call it before the first step")
        call, watcher = partial(step, *arguments, **options), self._watcher
        if is_instance(watcher.model, "torch.nn", "Module"):
            reruns = frameworks.torch.reruns.reruns(call, watcher, lambda: self._read(None, None)[1])
        elif is_instance(watcher.model, "flax.nnx", "Module") or (self._given and loaded("jax")):
            reruns = frameworks.jax.reruns.reruns(call, watcher.model, self._given, list(self._buffers))
        else:
            raise InputError(
                f"float64 is for PyTorch and JAX; record a float64 run into {self._writer.folder / TWIN}"
            )
        start = self._untied(self._read(None, None)[1] if watcher.model is not None else self._buffers)
        write_twin(self._writer, self._manifest(), start, reruns, self._stated.loss_scale)

    def _write(
        self, seen: WatchedStep, weights: Tensors, extras: Tensors, batch: dict[str, Fingerprint]
    ) -> None:
        self._given = {}
        self._has_gap = True  # until all of the step is on disk
        number, said = len(self._steps) + 1, self._stated
        groups = seen.groups if said.groups is None else said.groups
        if groups is None and not seen.updates and hasattr(self._watcher.optimizer, "param_groups"):
            groups = ()  # the optimizer was not called
        if seen.handed_norm is not None:
            extras["handed_norm"] = from_array(np.array(seen.handed_norm))
        grads = {name: divided(grad, said.loss_scale) for name, grad in seen.grads.items()}
        layers = prefixed("activation", seen.outputs) | prefixed("input", seen.inputs)
        self._writer.write("step", number, prefixed("grad", grads) | layers | extras)
        self._writer.write("weights", number, weights)
        notes = StepNotes(
            settings=None if groups is None else UpdateSettings(groups, said.clip),
            precision=seen.narrowest(),
            dropout=tuple(seen.dropout),
            activations=tuple(seen.activations.values()),
            ran=tuple(filter(None, seen.ran)) if number == 1 else (),
            batch=batch,
            is_stated=bool(said.groups is not None or said.clip or "loss_scale" in self._settings),
            clip=said.clip if groups is None else None,
            stated_precision=said.precision,
        )
        self._steps.append(notes)
        self._stated = stated(self._settings, self._params, number)
        self._has_gap = False

    def _require_no_gap(self) -> None:
        """A loop may catch the error of a full disk and train on."""
        if self._has_gap:
            raise InputError(f"{self._writer.folder}: step {len(self._steps) + 1} was lost; record it again")

    def _finish(self) -> None:
        self._finished = True
        self._require_no_gap()
        if not self._steps:
            raise InputError(f"{self._writer.folder}: no step was recorded; call run.step after each one")
        self._writer.finish(self._manifest())

    def _manifest(self) -> RecordingManifest:
        return RecordingManifest(
            format=FORMAT,
            id=self._writer.id,
            finished=True,
            params=self._params,
            buffers=tuple(self._untied(self._buffers)),
            ties=self._ties,
            steps=tuple(self._steps),
            kernels=self._watcher.kernels(),
        )

    def _read(self, params: object, buffers: object) -> tuple[Tensors, Tensors]:
        if self._watcher.model is None:
            return tensors_of(params), tensors_of(buffers)
        found = [leaf for leaf in array_leaves(self._watcher.model) if not leaf.transient]
        found += [Leaf(*each) for each in self._watcher.outside.items()]
        named = without_wrappers((leaf.name, leaf) for leaf in found).items()
        own = self._watcher.params  # in their gradients' shapes, which MegEngine's state_dict() flattens
        return (
            {name: real_tensor(name, own.get(name, x.value)) for name, x in named if x.role != "buffer"},
            {name: real_tensor(name, leaf.value) for name, leaf in named if leaf.role == "buffer"},
        )

    def _weights_after(self, params: object, buffers: object) -> Tensors:
        if self._watcher.model is not None and not (params is None and buffers is None):
            raise InputError("step: the weights are read from the model; leave out params= and buffers=")
        new_params, new_buffers = self._read(params, buffers)
        # A buffer may appear or change its shape, as those of quantisation's observers do.
        weights = self._checked("the weights", new_params) | self._untied(new_buffers)
        for name in sorted(self._shapes.keys() - weights.keys()):
            argument = "params" if name in self._params else "buffers"
            raise InputError(f"step: {name!r} is missing; pass {argument}= as they are after the step")
        return weights

    def _checked(self, what: str, tensors: Tensors) -> Tensors:
        tensors = self._untied(tensors)
        for name, tensor in tensors.items():
            if name not in self._shapes:
                raise InputError(f"step: in {what}, {unknown('tensor', name, self._shapes)}")
            if tensor.shape != self._shapes[name]:
                raise InputError(f"step: in {what}, {name!r} is {tensor.shape}, not {self._shapes[name]}")
        return tensors

    def _untied(self, tensors: Tensors) -> Tensors:
        return {name: tensor for name, tensor in tensors.items() if name not in self._ties}


def _watcher(model: Any, optimizer: object) -> Watcher:
    if model is None:
        if optimizer is not None:
            raise InputError("record: an optimizer needs its model; with params=, state it in settings=")
        return Watcher(None, None)
    if is_instance(model, "torch.nn", "Module"):
        return frameworks.torch.watcher.TorchWatcher(model, optimizer)
    if is_instance(model, "megengine.module", "Module"):
        return frameworks.megengine.MegEngineWatcher(model, optimizer)
    if is_instance(model, "flax.nnx", "Module"):
        return frameworks.nnx.NnxWatcher(model, optimizer)
    raise InputError(f"record: a {type(model).__name__} is no PyTorch, MegEngine or NNX module; use params=")
