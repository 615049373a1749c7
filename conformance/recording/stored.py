"""A recording on disk.

record.json             the manifest; it says `finished` only once everything else is written
weights-N.safetensors   parameters and buffers after N steps, under their own names
step-N.safetensors      all else of step N, under prefixes; step 0 has the starting slots
float64/                optionally, a recording of the first step in float64
"""

import re
import shutil
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from conformance.errors import InputError
from conformance.recording.settings import Settings
from conformance.spec import Layer
from conformance.spec.disk import write_atomically
from conformance.spec.precision import PrecisionName
from conformance.spec.safetensors_file import MAX_HEADER_BYTES, open_tensors, write_tensors
from conformance.spec.tensors import Tensors

FORMAT = 1
MANIFEST = "record.json"
TWIN = "float64"
FOUND_MAP = "map.found.toml"
_OWNER = "conformance.record"  # in each file's metadata, so that files of two recordings never mix
_OURS = re.compile(rf"(weights|step)-\d+\.safetensors|\.\w+\.partial|{re.escape(FOUND_MAP)}")

T = TypeVar("T")


class Activation(Struct, frozen=True, omit_defaults=True):
    name: str
    kind: str = ""  # the module's class
    layer: Layer | None = None  # where the oracle has its formula; then its input is stored too


class StepNotes(Struct, frozen=True, omit_defaults=True):
    settings: Settings | None = None  # None: not known
    precision: PrecisionName | None = None  # where arithmetic was seen to be narrower than the weights
    dropout: tuple[str, ...] = ()  # what was seen to be random
    activations: tuple[Activation, ...] = ()  # in the order of computing


class _Header(Struct, frozen=True):
    format: int
    id: str


class Manifest(_Header, frozen=True):
    finished: bool = False
    params: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    ties: dict[str, str] = {}  # second name to first; only the first is stored
    steps: tuple[StepNotes, ...] = ()
    twin_of: str = ""  # the id of the recording whose starting parameters this one has, and does not store


@dataclass(frozen=True)
class Step:
    """The tensors are lazy, and by name."""

    notes: StepNotes
    before: Tensors
    after: Tensors
    stored: Tensors

    def under(self, prefix: str) -> Tensors:
        return _under(self.stored, prefix)

    def scalar(self, name: str) -> float | None:
        return float(self.stored[name].load()) if name in self.stored else None


@dataclass(frozen=True)
class Recording:
    folder: Path
    manifest: Manifest
    steps: tuple[Step, ...]
    slots: Tensors  # at the start, by "PARAMETER/SLOT"; none if the optimizer was fresh
    twin: "Recording | None" = None

    @property
    def start(self) -> Tensors:
        return self.steps[0].before


class Writer:
    """Takes over a folder that is empty or holds a recording, and never one that holds anything else."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id = uuid.uuid4().hex
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if (folder / MANIFEST).exists():
                _decode(folder, _Header)
            elif not all(path.name.startswith(".") for path in folder.iterdir()):
                raise InputError(f"{folder}: holds files that are not a recording; choose another folder")
            self.write_manifest(Manifest(FORMAT, self.id))
            _clear(folder)
        except OSError as error:
            raise InputError(f"{folder}: cannot write: {error.strerror}") from None

    def write(self, kind: str, number: int, tensors: Tensors) -> None:
        write_tensors(_file(self.folder, kind, number), tensors, {_OWNER: f"{self.id}/{kind}/{number}"})

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.folder / MANIFEST, [msgspec.json.encode(manifest)])


def copy_recording(source: Path, target: Path) -> None:
    """The manifest goes last, so the copy is refused until it is whole."""
    Writer(target)
    try:
        for path in source.glob("*.safetensors"):
            shutil.copyfile(path, target / path.name)
    except OSError as error:
        raise InputError(f"{target}: cannot write: {error.strerror}") from None
    if (source / TWIN / MANIFEST).exists():
        copy_recording(source / TWIN, target / TWIN)
    write_atomically(target / MANIFEST, [(source / MANIFEST).read_bytes()])


def open_recording(folder: Path, parent: Recording | None = None) -> Recording:
    if (version := _decode(folder, _Header).format) != FORMAT:
        raise InputError(
            f"{folder}: a recording of format {version}, and this version reads {FORMAT}; upgrade it"
        )
    manifest = _decode(folder, Manifest)
    if not (manifest.finished and manifest.steps and manifest.params):
        raise InputError(f"{folder}: the recording did not finish; record it again")

    def read(kind: str, number: int) -> Tensors:
        tensors, metadata = open_tensors(path := _file(folder, kind, number))
        is_real = all(tensor.dtype.kind != "c" for tensor in tensors.values())
        if metadata.get(_OWNER) != f"{manifest.id}/{kind}/{number}" or not is_real:
            raise InputError(f"{path}: not written by this recording; record it again")
        return tensors

    shared = {}
    if parent and manifest.twin_of == parent.manifest.id:
        shared = {name: parent.start[name] for name in parent.manifest.params}
    elif manifest.twin_of:
        raise InputError(f"{folder}: only part of a recording; give the folder that it was made in")
    weights = [shared | read("weights", number) for number in range(len(manifest.steps) + 1)]
    steps = tuple(
        Step(notes, weights[number - 1], weights[number], read("step", number))
        for number, notes in enumerate(manifest.steps, start=1)
    )
    recording = Recording(folder, manifest, steps, _under(read("step", 0), "slot"))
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
    for number, step in enumerate(recording.steps, start=1):
        if {name: tensor.shape for name, tensor in step.after.items()} != shapes:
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


def _clear(folder: Path) -> None:
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name):
            path.unlink()
    if (folder / TWIN).is_dir():
        _clear(folder / TWIN)
        (folder / TWIN / MANIFEST).unlink(missing_ok=True)


def _file(folder: Path, kind: str, number: int) -> Path:
    return folder / f"{kind}-{number}.safetensors"


def _under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.partition("/")[2]: x for name, x in tensors.items() if name.startswith(f"{prefix}/")}
