"""The stored references: one file per case, and a manifest that says who witnessed it."""

import hashlib
import re
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from conformance.errors import InputError
from conformance.files import write_atomically
from conformance.oracle.expect.sampling import LARGE, SPREAD, even_spread
from conformance.oracle.expect.step import first_step
from conformance.spec import Array, Arrays, Case
from conformance.spec.inputs import Inputs, digest
from conformance.spec.record import prefixed
from conformance.tensors.formats.safetensors_file import encoded, read_arrays
from conformance.tensors.tensor import from_array

FORMAT = 2  # in format 1 no tensor is a sample
_MANIFEST = "manifest.json"


class UnusableReference(InputError):
    pass


class Witness(Struct, frozen=True, omit_defaults=True):
    versions: str
    conventions: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()  # those that it gives otherwise, under its conventions


class Entry(Struct, frozen=True, omit_defaults=True):
    case: str  # a digest of the case and its inputs
    content: str  # a digest of the file
    witnesses: dict[str, Witness] = {}
    absent: dict[str, str] = {}  # frameworks that could not witness, and why


class _Manifest(Struct):
    format: int
    references: dict[str, msgspec.Raw] = {}


class References:
    def __init__(self, folder: Path | None = None, update: str = "conformance references update") -> None:
        self.folder = folder or _installed_folder()
        self.update = update  # the command that rewrites them

    @cached_property
    def entries(self) -> dict[str, Entry]:
        path = self.folder / _MANIFEST
        try:
            manifest = msgspec.json.decode(path.read_bytes(), type=_Manifest)
            if manifest.format > FORMAT:
                raise InputError(
                    f"{path}: format {manifest.format} is newer than this release reads; upgrade"
                )
            return {name: msgspec.json.decode(raw, type=Entry) for name, raw in manifest.references.items()}
        except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UnusableReference(f"{path} is missing or damaged ({error}); {self._advice()}") from None

    def entries_to_update(self, *, whole: bool) -> dict[str, Entry]:
        """Without a manifest that can be read, only an update of every case loses nothing."""
        try:
            return self.entries
        except UnusableReference as problem:
            if not whole and any(self.folder.glob("*.safetensors")):
                raise InputError(f"{problem} with no -k: a part cannot be updated without the rest") from None
            self.entries = {}
            return self.entries

    def digest(self) -> str:
        return _digest(msgspec.json.encode({name: entry.content for name, entry in self.entries.items()}))

    def load(self, case: Case, inputs: Inputs) -> tuple[Arrays, tuple[str, ...]]:
        """The stored first step, and the names of its witnesses."""
        entry = self.entries.get(case.name)
        if entry and entry.case != digest(case, inputs):
            raise UnusableReference(
                f"the reference of {case.name} is outdated: the case changed; {self._advice(case.name)}"
            )
        return completed(self.stored(case.name), case, inputs), tuple(self.entries[case.name].witnesses)

    def stored(self, name: str) -> Arrays:
        entry = self.entries.get(name)
        if entry is None or not self._path(name, entry.content).is_file():
            raise UnusableReference(f"the reference of {name} is missing; {self._advice(name)}")
        path = self._path(name, entry.content)
        if _digest(path.read_bytes()) != entry.content:
            raise UnusableReference(f"{path} is damaged; {self._advice(name)}")
        return read_arrays(path)[0]

    def add_file(self, name: str, arrays: Arrays) -> str:
        """Files are named by their content, so this changes nothing until a manifest names the digest."""
        self.folder.mkdir(exist_ok=True)
        tensors = {key: from_array(_sampled(np.asarray(array))) for key, array in arrays.items()}
        data = b"".join(encoded(self.folder, tensors, {"format": str(FORMAT)}))
        content = _digest(data)
        write_atomically(self._path(name, content), [data])
        return content

    def commit(self, entries: Mapping[str, Entry]) -> None:
        """Switches to these entries in one rename, and then removes the files that they have replaced."""
        lines = (f'"{name}": {msgspec.json.encode(entries[name]).decode()}' for name in sorted(entries))
        text = f'{{"format": {FORMAT}, "references": {{\n' + ",\n".join(lines) + "\n}}\n"
        write_atomically(self.folder / _MANIFEST, [text.encode()])
        old, self.entries = self._files(), dict(sorted(entries.items()))
        for path in old - self._files():
            path.unlink(missing_ok=True)

    def remove_strays(self) -> None:
        """Only after an update of every case is it certain that a file outside the manifest is of no use."""
        for path in {*self.folder.glob("*.safetensors"), *self.folder.glob(".*.partial")} - self._files():
            path.unlink()

    def _files(self) -> set[Path]:
        return {self._path(name, entry.content) for name, entry in self.entries.items()}

    def _advice(self, name: str = "") -> str:
        return f"restore it, or run `{self.update}{name and ' -k ' + name}`"

    def _path(self, name: str, content: str) -> Path:
        return self.folder / (re.sub(r"[^\w-]", ".", f"{name}.{content[:8]}") + ".safetensors")


def _sampled(x: Array) -> Array:
    return x.ravel()[even_spread(x.size)] if x.size > LARGE else x


def completed(stored: Arrays, case: Case, inputs: Inputs) -> Arrays:
    """Of a large tensor only a sample is stored. The oracle's own values stand in for the rest."""
    sizes = prefixed("param", {name: x.size for name, x in inputs.state.params.items()})
    samples = [name for name, n in sizes.items() if n > LARGE and np.size(stored.get(name, ())) == SPREAD]
    whole = (
        {name: x.copy() for name, x in first_step(case, inputs).items() if name in samples} if samples else {}
    )
    for name, x in whole.items():
        x.flat[even_spread(x.size)] = stored[name]
    return stored | whole


def _installed_folder() -> Path:
    package = find_spec("conformance.references")
    if package is None or package.origin is None:
        raise InputError("the references are not installed; run `pip install .` in the checkout")
    return Path(package.origin).parent


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
