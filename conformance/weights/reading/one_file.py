"""Reads one checkpoint file. Its first bytes say what it is, as the suffixes are used loosely."""

import re
from dataclasses import replace
from pathlib import Path

from conformance.errors import InputError, blaming
from conformance.tensors.digests import Entries
from conformance.tensors.formats import keras_files, torch_files
from conformance.tensors.formats.archives import Archive
from conformance.tensors.formats.flax_files import read_msgpack
from conformance.tensors.formats.gguf_file import read_gguf
from conformance.tensors.formats.npz import read_npz
from conformance.tensors.formats.safetensors_file import LFS_CAUSE, LFS_POINTER, open_tensors
from conformance.tensors.tensor import TensorFile, Tensors
from conformance.weights import snapshots
from conformance.weights.reading.state_dicts import from_tree
from conformance.weights.reading.weights import Weights

USUAL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".mge", ".pkl")
EXPORT_SUFFIXES = (".keras", ".h5", ".hdf5", ".msgpack", ".gguf")  # beside a usual file, often its copy
SUFFIXES = USUAL_SUFFIXES + EXPORT_SUFFIXES
_MSGPACK = re.compile(rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9]", re.DOTALL)  # a map whose first key is text

# What is often found in place of the weights.
_STAND_INS = {
    LFS_POINTER: LFS_CAUSE,
    b"<!doctype html": "a web page, not the weights; download the file again",
    b"<html": "a web page, not the weights; download the file again",
    b"mgb": "a MegEngine inference graph, not a checkpoint; save the state dict with megengine.save",
}


def read_file(path: Path) -> Weights:
    return located(_read_file(path), path)


def located(weights: Weights, path: Path) -> Weights:
    status = path.stat()
    file = (status.st_dev, status.st_ino or path.resolve())
    return replace(weights, locations={name: (file, name) for name in weights.tensors})


def is_checkpoint(path: Path) -> bool:
    """By its suffix, or else by its first bytes, as `head.pth.tar` is. A snapshot that lies about is none."""
    if path.suffix.lower() in SUFFIXES or not path.is_file():
        return path.suffix.lower() in SUFFIXES
    try:
        with path.open("rb") as stream:
            head = stream.read(256)
    except OSError:
        return False
    is_safetensors = head[7:9] == b"\0{" and snapshots.METADATA_KEY.encode() not in head
    return (is_safetensors or head.startswith((b"PK\x03\x04", b"\x80"))) and may_hold_tensors(path)


def may_hold_tensors(path: Path) -> bool:
    """For a file that does not open: is it more than pickled settings, or another program's .bin?"""
    if path.suffix.lower() in (".safetensors", ".npz", ".json", *EXPORT_SUFFIXES) or not path.is_file():
        return True
    with path.open("rb") as stream:
        head = stream.read(1 << 20)
    is_cut_short = len(head) < 1024 and head.startswith(b"PK") and b"PK\x05\x06" not in head
    marks = (b"_rebuild", b"_reconstruct", b"_frombuffer", b"megengine", b'"data_offsets"', b"\x93NUMPY")
    is_stand_in = head.lower().startswith(tuple(_STAND_INS))
    return not head or is_cut_short or is_stand_in or any(mark in head for mark in marks)


def _read_file(path: Path) -> Weights:
    head = refuse_stand_in(path)
    with blaming(path):
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            archive = Archive(path, TensorFile(path).content)
            if {keras_files.WEIGHTS, "config.json"} <= archive.members.keys():
                return _from_keras(keras_files.read_keras(archive))
            is_npz = all(name.endswith(".npy") for name in archive.members)
            return from_tree(read_npz(archive) if is_npz else torch_files.read_archive(archive))
        if head.startswith(b"\x89HDF"):
            return _from_keras(keras_files.read_hdf5(path, TensorFile(path).content, set()))
        if head.startswith(b"GGUF"):
            return Weights(dict(read_gguf(path)))
        if head[7:9] == b"\0{" or (path.suffix.lower() == ".safetensors" and head[:1] != b"\x80"):
            tensors, metadata = open_tensors(path)
            if snapshots.METADATA_KEY in metadata:
                return snapshots.restore(tensors, metadata[snapshots.METADATA_KEY])
            return Weights(_with_ties(tensors, metadata))
        if head[:1] == b"\x80" or path.suffix.lower() == ".pkl":  # the oldest pickles have no mark
            return from_tree(torch_files.read_stream(path))
        if _MSGPACK.match(head):
            return from_tree(read_msgpack(path))
    raise InputError(f"{path}: not a safetensors, PyTorch, .npz, pickle, Keras, Flax or GGUF checkpoint")


def _from_keras(file: keras_files.KerasFile) -> Weights:
    weights = Weights(dict(file.tensors), file.roles, left_out=tuple(dict.fromkeys(file.left_out)))
    return weights.noting("left out as training state", file.left_out)


def _with_ties(tensors: Tensors, metadata: dict[str, str]) -> Entries:
    """`safetensors.torch.save_model` lists each name that it dropped, with the one that it kept."""
    found: Entries = dict(tensors)
    for dropped, kept in metadata.items():
        if kept in tensors and dropped not in tensors and dropped != "format":
            found[kept] = found[dropped] = replace(tensors[kept], storage=tensors[kept])
    return found


def refuse_stand_in(path: Path) -> bytes:
    """Returns the first bytes of what may be a real file."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a regular file")
    file = TensorFile(path)
    head = file.read(0, min(file.size, 64)).tobytes()
    if not head:
        raise InputError(f"{path}: the file is empty")
    for mark, cause in _STAND_INS.items():
        if head.lower().removeprefix(b"\xef\xbb\xbf").startswith(mark) and head[7:9] != b"\0{":
            raise InputError(f"{path}: {cause}")
    return head
