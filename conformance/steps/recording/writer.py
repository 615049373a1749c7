"""Writes a recording beside the one that it replaces, and swaps the two only once it is whole."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from conformance.errors import InputError
from conformance.files import write_atomically
from conformance.steps.recording.stored import (
    FORMAT,
    MANIFEST,
    OWNER,
    TWIN,
    RecordingManifest,
    file_of,
    recording_id,
)
from conformance.tensors.formats.safetensors_file import open_tensors, write_tensors
from conformance.tensors.tensor import Tensors

_UNFINISHED = re.compile(r"\.[0-9a-f]{32}\.(recording|partial)")  # what a killed process leaves


class RecordingWriter:
    def __init__(self, folder: Path, draft: Path) -> None:
        self.folder, self.draft = folder, draft
        self.id = uuid.uuid4().hex

    def write(self, kind: str, number: int, tensors: Tensors) -> None:
        _require_free(file_of(self.folder, kind, number))
        if not self.draft.is_dir():
            raise InputError(f"{self.folder}: another recording has taken it over; give each its own folder")
        write_tensors(file_of(self.draft, kind, number), tensors, {OWNER: f"{self.id}/{kind}/{number}"})

    def finish(self, manifest: RecordingManifest) -> None:
        _write_manifest(self.draft, manifest)

    def twin(self) -> "RecordingWriter":
        with _writing(self.folder):
            _require_replaceable(self.folder / TWIN)
            (self.draft / TWIN).mkdir(exist_ok=True)
        return RecordingWriter(self.folder / TWIN, self.draft / TWIN)


@contextmanager
def replacing(folder: Path) -> Iterator[RecordingWriter]:
    """The folder must be new, empty or hold a recording. Unless the block succeeds, it stays as it was."""
    folder = folder.absolute()  # the training may change the working directory
    draft = folder / f".{uuid.uuid4().hex}.recording"
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _require_replaceable(folder)
        _sweep(folder)
        draft.mkdir()
    old_twin = _twin_id(folder)
    try:
        yield RecordingWriter(folder, draft)
        with _writing(folder):
            for path in draft.rglob("*.safetensors"):
                _require_free(folder / path.relative_to(draft))
            _write_manifest(folder, RecordingManifest(FORMAT, ""))  # refused from here, until it is whole
            if old_twin is not None and old_twin == _twin_id(folder):  # else it was recorded for this one
                _clear(folder / TWIN)
                (folder / TWIN / MANIFEST).unlink()
            _move(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def copy_recording(source: Path, target: Path) -> None:
    with replacing(target) as writer, _writing(target):
        shutil.copytree(source, writer.draft, dirs_exist_ok=True)


def _move(draft: Path, folder: Path) -> None:
    _clear(folder)
    for path in draft.glob("*.safetensors"):
        path.replace(folder / path.name)
    if (draft / TWIN / MANIFEST).exists():
        (folder / TWIN).mkdir(exist_ok=True)
        _write_manifest(folder / TWIN, RecordingManifest(FORMAT, ""))
        _move(draft / TWIN, folder / TWIN)
    (draft / MANIFEST).replace(folder / MANIFEST)


def _clear(folder: Path) -> None:
    for path in filter(_is_ours, list(folder.glob("*-*.safetensors"))):
        path.unlink()


def _twin_id(folder: Path) -> str | None:
    with suppress(InputError):
        return recording_id(folder / TWIN)
    return None


def _sweep(folder: Path) -> None:
    for path in [*folder.glob(".*"), *folder.glob(f"{TWIN}/.*")]:
        if _UNFINISHED.fullmatch(path.name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _is_ours(path: Path) -> bool:
    """A checkpoint may have such a name too, and a copy under another name is the user's."""
    try:
        mark = open_tensors(path)[1].get(OWNER, "")
    except InputError:
        return False
    return mark.partition("/")[2] == path.stem.replace("-", "/")


def _require_free(path: Path) -> None:
    if path.exists() and not _is_ours(path):
        raise InputError(f"{path}: damaged, or not a recording's file; move it away or choose another folder")


def _require_replaceable(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        recording_id(folder)
    elif any(not path.name.startswith(".") for path in folder.glob("*")):
        raise InputError(f"{folder}: holds files that are not a recording; choose another folder")


def _write_manifest(folder: Path, manifest: RecordingManifest) -> None:
    write_atomically(folder / MANIFEST, [msgspec.json.encode(manifest)])


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{folder}: cannot write: {error.strerror or error}") from None
