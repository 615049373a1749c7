"""Reads what JAX's users save: Orbax's folders, through TensorStore, and Flax's msgpack files."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from conformance.errors import InputError
from conformance.tensors import dtypes
from conformance.tensors.formats.libraries import is_inside, library, nested, reading
from conformance.tensors.formats.safetensors_file import read_small
from conformance.tensors.formats.unread import unread
from conformance.tensors.tensor import Array, LazyTensor
from conformance.tensors.views import deferred

ORBAX_METADATA = "_METADATA"
_ORBAX, _MSGPACK = "Orbax checkpoint", "Flax msgpack file"
_ARRAYS = ("jax.Array", "np.ndarray")
_ARRAY_CODE, _SCALAR_CODE = 1, 3  # of Flax's extensions to msgpack


def read_orbax(folder: Path) -> object:
    store = library("tensorstore", folder, f"an {_ORBAX}")
    text = read_small(folder / ORBAX_METADATA, "metadata")
    context, files = store.Context(), {"driver": "file", "path": f"{folder.resolve().as_posix()}/"}
    is_database = (folder / "manifest.ocdbt").exists()

    def array(name: str) -> LazyTensor:
        if not (is_database or is_inside(name)):
            raise InputError(f"{folder}: the array {name!r} is outside the checkpoint's folder")
        place = {"driver": "ocdbt", "base": files, "path": ""} if is_database else files
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": place | {"path": f"{place['path']}{name}/"},
            # Or a file that is lost would read as zeros.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
        stored = store.open(spec, read=True, context=context).result()

        def load() -> Array:
            with reading(folder, _ORBAX):
                return np.asarray(stored.read().result())

        return deferred(stored.shape, _dtype(folder, stored.dtype.name), load)

    with reading(folder, _ORBAX):
        metadata = json.loads(text)
        leaves: dict[tuple[str, ...], object] = {}
        for entry in metadata["tree_metadata"].values():
            path, kind = (
                tuple(str(x["key"]) for x in entry["key_metadata"]),
                entry["value_metadata"]["value_type"],
            )
            is_plain = kind in ("scalar", "string") or entry["value_metadata"]["skip_deserialize"]
            leaves[path] = array(".".join(path)) if kind in _ARRAYS else None if is_plain else unread(kind)()
        arrays = [path for path, leaf in leaves.items() if isinstance(leaf, LazyTensor)]
        if all(path[1:] and path[-1] == "value" for path in arrays):  # as each of NNX's variables is saved
            leaves = {path[:-1] if isinstance(x, LazyTensor) else path: x for path, x in leaves.items()}
        return nested(leaves)


def read_msgpack(path: Path) -> object:
    msgpack = library("msgpack", path, f"a {_MSGPACK}")

    def extension(code: int, data: bytes) -> object:
        if code not in (_ARRAY_CODE, _SCALAR_CODE):
            return unread(f"extension {code}")()
        shape, name, elements = msgpack.unpackb(data)
        array = np.frombuffer(elements, _dtype(path, name)).reshape(shape)
        return array if code == _ARRAY_CODE else array[()]

    def mapping(node: dict[Any, Any]) -> object:
        if "__msgpack_chunked_array__" in node:  # one of more than a gigabyte
            return np.concatenate(list(node["chunks"].values())).reshape(*node["shape"].values())
        return node

    with reading(path, _MSGPACK):
        return msgpack.unpackb(
            path.read_bytes(), ext_hook=extension, object_hook=mapping, strict_map_key=False
        )


def _dtype(path: Path, name: str) -> dtypes.Dtype:
    if (dtype := dtypes.named(name)) is None:
        raise InputError(f"{path}: an array has the unsupported dtype {name!r}")
    return dtype
