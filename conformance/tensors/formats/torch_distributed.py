"""Reads what `torch.distributed.checkpoint` saves: a pickled list of chunks, each a `torch.save`."""

import io
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from conformance.errors import InputError, blaming
from conformance.tensors import views
from conformance.tensors.dtypes import Dtype
from conformance.tensors.formats.archives import Archive
from conformance.tensors.formats.libraries import is_inside, nested, reading
from conformance.tensors.formats.pickles import unpickle
from conformance.tensors.formats.safetensors_file import read_small
from conformance.tensors.formats.torch_files import read_archive
from conformance.tensors.formats.torch_tensors import REBUILDERS
from conformance.tensors.formats.unread import attributes_of
from conformance.tensors.tensor import BYTE, LazyTensor, Shape, TensorFile, from_array

METADATA = ".metadata"
_KIND = "distributed checkpoint"
_CHUNKS_KEPT = 256  # open at once; a row of a tensor may cross that of every rank


def read_distributed(folder: Path) -> object:
    pickled = read_small(folder / METADATA, "metadata")
    with blaming(folder), reading(folder / METADATA, _KIND):
        metadata = attributes_of(unpickle(io.BytesIO(pickled), REBUILDERS))
        places = {}
        for index, place in metadata["storage_data"].items():
            about = attributes_of(index)
            places[about["fqn"], tuple(about.get("offset") or ())] = attributes_of(place)
        files = {name: _open(folder, name) for name in {each["relative_path"] for each in places.values()}}
        open_chunk = lru_cache(_CHUNKS_KEPT)(_open_chunk)

        def chunk(name: str, dtype: Dtype, offsets: Shape, sizes: Shape) -> LazyTensor:
            place = places[name, offsets]
            holder = files[place["relative_path"]]
            if place.get("transform_descriptors"):
                raise InputError(f"{name!r} is compressed or encrypted, which is not supported")
            if place["offset"] + place["length"] > holder.size:
                raise InputError(f"{holder.path}: truncated; it ends before {name!r} does")
            opened = partial(open_chunk, holder, place["offset"], place["length"], sizes, dtype)
            return LazyTensor(sizes, dtype, lambda start, stop: opened().read(start, stop))

        def tensor(name: str, about: dict[str, Any]) -> LazyTensor | None:
            if "chunks" not in about:  # a pickled number or setting
                return None
            shape, dtype = about["size"], about["properties"].state[0].dtype
            chunks = [each for each in map(attributes_of, about["chunks"]) if all(each["sizes"])]
            tiles = [(each["offsets"], chunk(name, dtype, **each)) for each in chunks]
            whole = views.tiled(tiles) if all(shape) else from_array(np.empty(shape, dtype))
            if whole.shape != shape:
                raise InputError(f"the chunks of {name!r} make {list(whole.shape)} of {list(shape)}")
            return whole

        paths, entries = metadata.get("planner_data") or {}, metadata["state_dict_metadata"]
        return nested(
            {paths.get(name, (name,)): tensor(name, attributes_of(entries[name])) for name in entries}
        )


def _open(folder: Path, name: str) -> TensorFile:
    if not is_inside(name):
        raise InputError(f"{folder}: the file {name!r} is outside the checkpoint's folder")
    return TensorFile(folder / name)


def _open_chunk(file: TensorFile, offset: int, length: int, shape: Shape, dtype: Dtype) -> LazyTensor:
    with blaming(file.path):
        tensor = read_archive(Archive(file.path, file.tensor(offset, (length,), BYTE)))
        if not (isinstance(tensor, LazyTensor) and (tensor.shape, tensor.dtype) == (shape, dtype)):
            raise InputError(f"damaged; the chunk at byte {offset:,} is not the one that {METADATA} lists")
    return tensor
