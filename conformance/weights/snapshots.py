"""A snapshot is plain data, so that it can be pickled, sent to another machine, or saved."""

import os
import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from conformance.errors import InputError
from conformance.frameworks.saved_layout import LowRank, SavedLayout, ready_made
from conformance.frameworks.trees import Role
from conformance.tensors import dtypes
from conformance.tensors.digests import Digest, Entries, Entry, block_count, digest, is_quantised
from conformance.tensors.formats.safetensors_file import open_tensors, write_arrays
from conformance.tensors.quantised import Grid, Quantised, grid_of, on_grid
from conformance.tensors.tensor import Array, LazyTensor, Tensors, from_array
from conformance.weights.as_saved import computed
from conformance.weights.reading.weights import Part, Weights

FORMAT = 1
METADATA_KEY = "conformance.snapshot"
_SOURCE_OF_NOTE = re.compile(r"^(/|[A-Za-z]:\\).*?: ")  # early snapshots have their checkpoint's path there
_LEFT_OUT = "left out as training state: "


class _DigestNotes(msgspec.Struct, omit_defaults=True):
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    dtype: str
    nans: int = 0
    infinities: int = 0
    all_zero: bool = False
    quantised: bool = False


class _GridNotes(msgspec.Struct):
    kind: str
    block: tuple[Annotated[int, msgspec.Meta(gt=0)], ...]
    parts: tuple[str, str | None, str | None]  # the arrays with its scales, zeros and offsets
    is_foreign: bool


class _TensorNotes(msgspec.Struct, omit_defaults=True):
    role: Role | None = None
    shard: str = ""
    tied_to: str | None = None  # then the array is stored under that name only
    digest: _DigestNotes | None = None  # then the array holds the blocks' hashes
    untied: bool = False  # the source records ties, so one that is not listed does not exist
    part: Part | None = None
    transient: bool = False
    saved_as: str | None = None  # by its library, if under another name
    unsaved: bool = False
    computed: bool = False  # no weight, but what its library saves in place of some
    grid: _GridNotes | None = None  # then the array holds the codes
    quantised: bool = False  # in a way that has no grid
    adapter: LowRank | None = None


class _SnapshotHeader(msgspec.Struct):
    format: int


class _SnapshotManifest(_SnapshotHeader):
    tensors: dict[str, _TensorNotes]
    notes: tuple[str, ...] = ()
    ties_head: bool | None = None
    is_complete: bool = False
    left_out: tuple[str, ...] | None = None  # early snapshots have it only in their notes
    is_early: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """Weights as they were. Every check takes one wherever it takes a model, and it can be pickled."""

    # Pickles name this module, this class and these two fields, so none of them may be renamed.
    _arrays: dict[str, Array]
    _manifest: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file that the checks and the command read back as this snapshot.

        Args:
            path: The file to write. An earlier snapshot there is replaced; any other file is an error.
        """
        if not _is_replaceable(Path(path)):
            raise InputError(f"{path} exists and is no snapshot; choose another path, or remove it")
        write_arrays(Path(path), self._arrays, {METADATA_KEY: self._manifest})

    def __repr__(self) -> str:
        size = sum(array.nbytes for array in self._arrays.values())
        return f"<Snapshot of {len(self._arrays):,} tensors in {size:,} bytes>"


def _is_replaceable(path: Path) -> bool:
    if not (path.is_file() and path.stat().st_size):
        return True
    try:
        return METADATA_KEY in open_tensors(path)[1]
    except InputError:
        return False


def capture(weights: Weights, *, as_digests: bool) -> Snapshot:
    arrays: dict[str, Array] = {}
    items: dict[str, _TensorNotes] = {}
    first_names: dict[Hashable, str] = {}
    layout = next(iter(weights.layouts()), SavedLayout({}))
    saved_as = {live: saved for saved, live in layout.renames.items() if saved != live}
    for name, entry in (computed([layout]) | weights.tensors).items():
        item = items[name] = _TensorNotes(
            weights.roles.get(name),
            entry.shard,
            untied=entry.storage is not None,
            part=weights.parts.get(name),
            transient=name in weights.transient,
            saved_as=saved_as.get(name),
            unsaved=name in layout.unsaved,
            computed=name not in weights.tensors,
            adapter=weights.adapters.get(name),
        )
        if entry.storage is not None and first_names.setdefault(entry.storage, name) != name:
            item.tied_to = first_names[entry.storage]
        elif as_digests or isinstance(entry, Digest):
            found = digest(entry)
            item.digest = _DigestNotes(
                found.shape,
                found.dtype.name,
                found.nans,
                found.infinities,
                found.all_zero,
                found.is_quantised,
            )
            arrays[name] = _copy(found.hashes)
        elif grid := grid_of(entry):
            parts = {f"{name}\0{part}": getattr(grid, part) for part in ("scales", "zeros", "offsets")}
            scales, zeros, offsets = (key if part else None for key, part in parts.items())
            item.grid = _GridNotes(grid.kind, grid.block, (str(scales), zeros, offsets), grid.is_foreign)
            arrays |= {key: _copy(part) for key, part in {name: grid.codes, **parts}.items() if part}
        else:
            arrays[name], item.quantised = _copy(entry), is_quantised(entry)
    manifest = _SnapshotManifest(
        FORMAT,
        items,
        weights.notes,
        weights.ties_head,
        weights.is_complete,
        weights.left_out,
        weights.is_early,
    )
    return Snapshot(arrays, msgspec.json.encode(manifest).decode())


def from_snapshot(snapshot: Snapshot) -> Weights:
    found = restore({name: from_array(array) for name, array in snapshot._arrays.items()}, snapshot._manifest)
    return replace(found, locations={name: (snapshot, name) for name in found.tensors})


def restore(stored: Tensors, manifest_text: str) -> Weights:
    manifest = _parse(manifest_text)
    listed = {name for name, item in manifest.tensors.items() if item.tied_to is None}
    listed |= {key for item in manifest.tensors.values() if item.grid for key in item.grid.parts if key}
    if stored.keys() != listed:
        raise InputError("damaged snapshot: its tensors are not the ones that it lists")
    token = object()  # ties hold within this snapshot only
    tensors: Entries = {}
    items = manifest.tensors
    tied = {item.tied_to for item in items.values()}
    for name, item in manifest.tensors.items():
        if item.tied_to is None:
            entry = _entry(name, stored, item)
            knows_ties = item.untied or item.role or name in tied  # a role comes from a module
            tensors[name] = replace(entry, shard=item.shard, storage=(token, name) if knows_ties else None)
        elif item.tied_to in tensors:
            tensors[name] = tensors[item.tied_to]
        else:
            raise InputError(f"damaged snapshot: {name!r} is tied to a tensor that is not there")
    renames = {item.saved_as: name for name, item in items.items() if item.saved_as}
    unsaved = frozenset(name for name, item in items.items() if item.unsaved)
    made = {name: tensors.pop(name) for name, item in items.items() if item.computed}
    return Weights(
        tensors,
        {name: item.role for name, item in items.items() if item.role},
        tuple(_SOURCE_OF_NOTE.sub("", note) for note in manifest.notes),
        {name: item.part for name, item in items.items() if item.part},
        transient=frozenset(name for name, item in items.items() if item.transient),
        layouts=lambda: [SavedLayout(renames, unsaved, ready_made(made))],
        ties_head=manifest.ties_head,
        is_complete=manifest.is_complete,
        left_out=_noted(manifest) if manifest.left_out is None else manifest.left_out,
        is_early=manifest.is_early,
        adapters={name: item.adapter for name, item in items.items() if item.adapter},
    )


def _noted(manifest: _SnapshotManifest) -> tuple[str, ...]:
    """The keys that the notes say were left out, unless the model has a layer of that name."""
    lists = (re.sub(r" and [\d,]+ more$", "", note.partition(_LEFT_OUT)[2]) for note in manifest.notes)
    held = {word for name in manifest.tensors for word in name.split(".")[:2]}
    return tuple(key for keys in lists for key in keys.split(", ") if key and key not in held)


def _parse(text: str) -> _SnapshotManifest:
    try:
        version = msgspec.json.decode(text, type=_SnapshotHeader).format
        if version == FORMAT:
            return msgspec.json.decode(text, type=_SnapshotManifest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"damaged snapshot: {error}") from None
    raise InputError(f"a snapshot of format {version}, and this version reads {FORMAT}; upgrade it")


def _entry(name: str, stored: Tensors, item: _TensorNotes) -> Entry:
    if item.digest:
        return _as_digest(name, stored[name], item.digest)
    if item.grid:
        scales, zeros, offsets = item.grid.parts
        parts = stored[scales], stored.get(zeros or ""), stored.get(offsets or "")
        return on_grid(Grid(item.grid.kind, stored[name], item.grid.block, *parts, item.grid.is_foreign))
    return Quantised(**vars(stored[name])) if item.quantised else stored[name]


def _as_digest(name: str, hashes: LazyTensor, about: _DigestNotes) -> Digest:
    if (dtype := dtypes.named(about.dtype)) is not None:
        found = Digest(about.shape, dtype, hashes, about.nans, about.infinities, about.all_zero)
        found = replace(found, is_quantised=about.quantised)
        if hashes.dtype == np.uint64 and hashes.shape == (block_count(found.size),):
            return found
    raise InputError(f"damaged snapshot: the digest of {name!r} does not fit its shape and dtype")


def _copy(tensor: LazyTensor) -> Array:
    copy = np.empty(tensor.size, tensor.dtype)
    for start, stop in tensor.spans():
        copy[start:stop] = tensor.read(start, stop)
    return copy.reshape(tensor.shape)
