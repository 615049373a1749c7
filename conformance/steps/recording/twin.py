"""Stores the first step in float64, with its spread, as a recording inside the recording."""

import numpy as np
from msgspec.structs import replace

from conformance.frameworks.reruns import Reruns
from conformance.spec.record import prefixed
from conformance.steps.recording.handed import loss_tensor
from conformance.steps.recording.spread import spread_of
from conformance.steps.recording.stored import RecordingManifest, StepNotes
from conformance.steps.recording.writer import RecordingWriter
from conformance.tensors.tensor import Tensors
from conformance.tensors.values import divided


@np.errstate(all="ignore")
def write_twin(
    parent: RecordingWriter, manifest: RecordingManifest, start: Tensors, reruns: Reruns, scale: float
) -> None:
    """`start` are the buffers before the step. The parameters are the parent's, and are not stored again."""
    (loss, seen, buffers), writer = reruns.exact, parent.twin()
    grads = {name: divided(grad, scale) for name, grad in seen.grads.items() if name in manifest.params}
    layers = prefixed("activation", seen.outputs) | prefixed("input", seen.inputs)
    writer.write("weights", 0, start)
    writer.write("step", 0, {})
    writer.write("step", 1, prefixed("grad", grads) | layers | {"loss": loss_tensor(loss / scale)})
    writer.write("weights", 1, start | {name: x for name, x in buffers.items() if name not in manifest.ties})
    notes = StepNotes(activations=tuple(seen.activations.values()), near_kink=seen.near_kink)
    spread = spread_of(reruns, scale)
    writer.finish(replace(manifest, id=writer.id, steps=(notes,), twin_of=parent.id, spread=spread))
