"""Reads Keras's `.keras`, `.weights.h5` and older `.h5` files, through h5py."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from conformance.errors import InputError
from conformance.tensors import dtypes, views
from conformance.tensors.formats.archives import Archive, stream_of
from conformance.tensors.formats.libraries import library, reading
from conformance.tensors.formats.safetensors_file import MAX_HEADER_BYTES
from conformance.tensors.tensor import BYTE, Array, LazyTensor, Tensors

WEIGHTS = "model.weights.h5"
_KIND = "HDF5 file"
_TRAINING_STATE = re.compile(
    r"(.*?(^|/)(\w*optimizer|optimizer_weights|_?(compile_)?metrics|seed_generator))/"
)
_MOVING_STATISTICS = 2  # the last of a BatchNormalization's variables, which have no names


class KerasFile(NamedTuple):
    tensors: Tensors
    roles: dict[str, Literal["trainable", "frozen", "buffer"]]
    left_out: list[str]


def read_keras(archive: Archive) -> KerasFile:
    with reading(archive.path, ".keras file"):
        frozen = set(_frozen(json.loads(archive.head("config.json", MAX_HEADER_BYTES))))
    return read_hdf5(
        archive.path, archive.tensor(WEIGHTS, 0, (archive.members[WEIGHTS].file_size,), BYTE), frozen
    )


def read_hdf5(path: Path, content: LazyTensor, frozen: set[str]) -> KerasFile:
    """`frozen` has the names of layers."""
    h5py, found = library("h5py", path, f"an {_KIND}"), KerasFile({}, {}, [])

    def visit(place: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset) or node.dtype.kind in "SO":
            return
        if state := _TRAINING_STATE.match(place):
            found.left_out.append(state[1].replace("/", "."))
            return
        name = place.removeprefix("model_weights/").removesuffix(":0").replace("/", ".")
        found.tensors[name], layer = _tensor(path, node), node.parent
        if _is_statistic(place, len(layer)):
            found.roles[name] = "buffer"
        elif frozen and layer.attrs.get("name") in frozen:  # HDF5 can hang on damaged text; .keras has a CRC
            found.roles[name] = "frozen"

    with reading(path, _KIND):
        h5py.File(stream_of(content), "r").visititems(visit)  # which follows no link to another file
    return found


def _is_statistic(place: str, variables: int) -> bool:
    layer = re.search(r"(?<![^/])(batch_)?normalization(_\d+)?/vars/(\d)$", place)
    return layer is not None and (not layer[1] or int(layer[3]) >= variables - _MOVING_STATISTICS)


def _tensor(path: Path, dataset: Any) -> LazyTensor:
    if dataset.external or dataset.is_virtual:
        raise InputError(f"{path}: {dataset.name!r} lies in another file")
    dtype = dtypes.BFLOAT16 if dataset.dtype == np.dtype("V2") else dtypes.named(dataset.dtype.name)
    if dtype is None:
        raise InputError(f"{path}: {dataset.name!r} has the unsupported dtype {dataset.dtype}")

    def load() -> Array:
        with reading(path, _KIND):
            values = np.asarray(dataset[()])
        return values.view(dtype) if values.dtype.kind == "V" else values.astype(dtype, copy=False)

    return views.deferred(dataset.shape, dtype, load)


def _frozen(config: object) -> Iterator[str]:
    if isinstance(config, dict) and config.get("trainable") is False and isinstance(config.get("name"), str):
        yield config["name"]
    for inner in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _frozen(inner)
