"""A recording on disk.

record.json             the manifest; it says `finished` only once everything else is written
weights-N.safetensors   parameters and buffers after N steps, under their own names
step-N.safetensors      all else of step N, under prefixes; step 0 has the starting slots
float64/                optionally, a recording of the first step in float64, with that step's spread
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from conformance.errors import InputError
from conformance.frameworks.watcher import Activation
from conformance.spec import PRECISIONS, ClipNorm, ClipValue
from conformance.spec.precision import UNIT_ROUNDOFF, PrecisionName
from conformance.steps.recording.batches import Fingerprint, fingerprint
from conformance.steps.recording.settings import UpdateSettings
from conformance.steps.recording.spread import Spread
from conformance.tensors.formats.safetensors_file import MAX_HEADER_BYTES, open_tensors
from conformance.tensors.tensor import Tensors

FORMAT = 1
MANIFEST = "record.json"
TWIN = "float64"
OWNER = "conformance.record"  # in each file's metadata, so that files of two recordings never mix

T = TypeVar("T")


class StepNotes(Struct, frozen=True, omit_defaults=True):
    settings: UpdateSettings | None = None  # None: not known
    precision: PrecisionName | None = None  # where arithmetic was seen to be narrower than the weights
    dropout: tuple[str, ...] = ()  # what was seen to be random
    activations: tuple[Activation, ...] = ()  # in the order of computing
    ran: tuple[str, ...] = ()  # of a PyTorch module's first step: its layers, as they ended
    batch: dict[str, Fingerprint] = {}
    is_stated: bool | None = None  # whether the user said something of the update
    clip: ClipNorm | ClipValue | None = None  # as stated, where the other settings are not known
    stated_precision: PrecisionName | None = None
    near_kink: bool = False  # of a float64 run: float32 rounding may take another branch


class _RecordingHeader(Struct, frozen=True):
    format: int
    id: str


class RecordingManifest(_RecordingHeader, frozen=True):
    finished: bool = False
    params: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    ties: dict[str, str] = {}  # second name to first; only the first is stored
    steps: tuple[StepNotes, ...] = ()
    twin_of: str = ""  # the id of the recording whose starting parameters this one has, and does not store
    spread: Spread | None = None  # of such a twin: how far rounding moves the step that it widens
    kernels: str = ""  # the kind of CPU; on another, seeded batches and constants differ in the last bit


@dataclass(frozen=True)
class RecordedStep:
    """The tensors are lazy, and by name."""

    notes: StepNotes
    before: Tensors
    after: Tensors
    stored: Tensors

    def under(self, prefix: str) -> Tensors:
        return _under(self.stored, prefix)

    @cached_property
    def batch(self) -> dict[str, Fingerprint]:
        """A recording may hold a sample of the values instead."""
        return self.notes.batch or {name: fingerprint(x.load()) for name, x in self.under("batch").items()}

    @property
    def clip(self) -> ClipNorm | ClipValue | None:
        return self.notes.settings.clip if self.notes.settings else self.notes.clip

    @property
    def is_stated(self) -> bool:
        if self.notes.is_stated is not None:
            return self.notes.is_stated
        # Where the notes do not say: settings are only read from an optimizer that is seen at work.
        return bool(self.clip or (self.notes.settings and "handed_norm" not in self.stored))

    def scalar(self, name: str) -> float | None:
        return float(self.stored[name].load()) if name in self.stored else None


@dataclass(frozen=True)
class Recording:
    folder: Path
    manifest: RecordingManifest
    steps: tuple[RecordedStep, ...]
    slots: Tensors  # at the start, by "PARAMETER/SLOT"; none if the optimizer was fresh
    generators: Tensors  # the global ones' states at the start
    twin: "Recording | None" = None

    @property
    def start(self) -> Tensors:
        return self.steps[0].before

    @property
    def ran(self) -> tuple[str, ...]:
        """Activations that hooks saw show it too. Those that were handed over may be sorted by name."""
        notes = self.steps[0].notes
        return notes.ran or tuple(each.name for each in notes.activations if each.kind)

    @property
    def spread(self) -> Spread | None:
        return self.twin.manifest.spread if self.twin else None

    @property
    def is_smooth(self) -> bool:
        return bool(self.spread and self.spread.is_smooth)

    @cached_property
    def coarsest_format(self) -> str:
        """That the gradients were seen to be stored or computed in."""
        formats = {grad.dtype.name for step in self.steps for grad in step.under("grad").values()}
        formats |= {PRECISIONS[step.notes.precision].products for step in self.steps if step.notes.precision}
        return max(sorted(formats), key=lambda name: UNIT_ROUNDOFF.get(name, math.inf))


def recording_id(folder: Path) -> str:
    return _decode(folder, _RecordingHeader).id


def file_of(folder: Path, kind: str, number: int) -> Path:
    return folder / f"{kind}-{number}.safetensors"


def open_recording(folder: Path, parent: Recording | None = None) -> Recording:
    if (version := _decode(folder, _RecordingHeader).format) != FORMAT:
        raise InputError(
            f"{folder}: a recording of format {version}, and this version reads {FORMAT}; upgrade it"
        )
    manifest = _decode(folder, RecordingManifest)
    if not (manifest.finished and manifest.steps and manifest.params):
        raise InputError(f"{folder}: the recording did not finish; record it again")

    def read(kind: str, number: int) -> Tensors:
        tensors, metadata = open_tensors(path := file_of(folder, kind, number))
        is_real = all(tensor.dtype.kind != "c" for tensor in tensors.values())
        if metadata.get(OWNER) != f"{manifest.id}/{kind}/{number}" or not is_real:
            raise InputError(f"{path}: not written by this recording; record it again")
        return tensors

    shared = {}
    if parent and manifest.twin_of == parent.manifest.id:
        shared = {name: parent.start[name] for name in parent.manifest.params}
    elif manifest.twin_of:
        raise InputError(f"{folder}: only part of a recording; give the folder that it was made in")
    weights = [shared | read("weights", number) for number in range(len(manifest.steps) + 1)]
    steps = tuple(
        RecordedStep(notes, weights[number - 1], weights[number], read("step", number))
        for number, notes in enumerate(manifest.steps, start=1)
    )
    start = read("step", 0)
    recording = Recording(folder, manifest, steps, _under(start, "slot"), _under(start, "generator"))
    if problem := _inconsistency(recording):
        raise InputError(f"{folder}: damaged recording: {problem}")
    if parent is None and (folder / TWIN / MANIFEST).exists():
        return replace(recording, twin=open_recording(folder / TWIN, recording))
    return recording


def _inconsistency(recording: Recording) -> str | None:
    manifest = recording.manifest
    shapes = {name: tensor.shape for name, tensor in recording.start.items()}
    if sorted(shapes) != sorted(manifest.params + manifest.buffers):
        return "its tensors are not the ones that it lists"
    spread = manifest.spread
    sizes = [spread.unit, *(x for each in spread.sigmas.values() for x in each.values())] if spread else []
    if any(each < 0 for each in sizes):
        return "its spread is negative"
    for number, step in enumerate(recording.steps, start=1):
        after = step.after
        if shapes.keys() - after.keys() or any(after[x].shape != shapes[x] for x in manifest.params):
            return f"the weights have other names or shapes after step {number}"
        if not ("loss" in step.stored and step.under("grad")):
            return f"step {number} has no loss or no gradients"
        if any(shapes.get(name) != grad.shape for name, grad in step.under("grad").items()):
            return f"a gradient of step {number} fits no parameter"
        if any(step.stored[name].shape for name in step.stored.keys() & {"loss", "handed_norm"}):
            return f"a scalar of step {number} is not one"
        profiles = (*step.under("batch").values(), *step.under("activation").values())
        if any(len(each.shape) != 1 or each.size < 3 for each in profiles):
            return f"a profile of step {number} is not one"
    return None


def _decode(folder: Path, schema: type[T]) -> T:
    path = folder / MANIFEST
    try:
        if not path.is_file():
            if folder.is_dir():
                raise InputError(f"{folder}: no {MANIFEST}, so not a recording")
            raise InputError(
                f"{folder}: " + ("a file; give its folder" if folder.exists() else "no such folder")
            )
        if path.stat().st_size > MAX_HEADER_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_HEADER_BYTES:,} bytes")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    try:
        return msgspec.json.decode(data, type=schema)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged manifest: {error}") from None


def _under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.partition("/")[2]: x for name, x in tensors.items() if name.startswith(f"{prefix}/")}
