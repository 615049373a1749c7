"""Reads a checkpoint that is a folder: shards with an index, shards without one, or a single file."""

import json
import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import msgspec

from conformance.errors import InputError
from conformance.spec.safetensors_file import MAX_HEADER_BYTES
from conformance.spec.tensors import TensorFile
from conformance.weights.contents import Entries, Role, Weights, some
from conformance.weights.files.formats import SUFFIXES, read_file, refuse_stand_in

_MODEL_STEMS = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model")
_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)", re.IGNORECASE)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_path(path: Path) -> Weights:
    try:
        if path.is_dir():
            return _read_folder(path)
        return _read_index(path) if path.suffix.lower() == ".json" else read_file(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except MemoryError:
        raise InputError(f"{path}: out of memory while opening it") from None


def _read_folder(folder: Path) -> Weights:
    # Hidden files are other programs' litter: macOS's ._model.safetensors, a save in progress.
    files = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())
    for suffixes in (SUFFIXES[:1], SUFFIXES[1:]):  # a folder from a model hub may hold each format once
        endings = tuple(f"{suffix}.index.json" for suffix in suffixes)
        if indexes := [path for path in files if path.name.lower().endswith(endings)]:
            return _read_index(_only(folder, indexes))
        if found := [path for path in files if path.suffix.lower() in suffixes]:
            return _read_unindexed(folder, found)
    raise InputError(f"{folder}: no weights in this folder; looked for {', '.join(SUFFIXES)}")


def _read_unindexed(folder: Path, found: list[Path]) -> Weights:
    if numbered := [path for path in found if _NUMBERED.fullmatch(path.name)]:
        _require_every_number(numbered)
    chosen = numbered or [path for path in found if path.stem.lower() in _MODEL_STEMS] or found
    if len(chosen) == 1 or not (numbered or chosen[0].suffix.lower() == ".safetensors"):
        weights = read_file(_only(folder, chosen))
    else:
        weights = _merge(folder, {path.name: read_file(path) for path in chosen})
    others = [path.name for path in found if path not in chosen]
    return replace(weights, notes=(*weights.notes, f"not read: {some(others)}")) if others else weights


def _only(folder: Path, candidates: list[Path]) -> Path:
    if len(candidates) > 1:
        raise InputError(f"{folder}: holds {some(path.name for path in candidates)}; name the one to read")
    return candidates[0]


def _require_every_number(shards: list[Path]) -> None:
    matches = filter(None, (_NUMBERED.fullmatch(path.name) for path in shards))
    for head, digits, tail, total in {
        (match[1], len(match[2]), match[3], int(match[4])) for match in matches
    }:
        first = 0 if shards[0].with_name(f"{head}{0:0{digits}}{tail}") in shards else 1
        for number in range(first, first + total):
            if (path := shards[0].with_name(f"{head}{number:0{digits}}{tail}")) not in shards:
                raise InputError(f"{path}: this shard is missing")


def _read_index(path: Path) -> Weights:
    weight_map = _parse_index(path)
    shards = {}
    for shard in sorted(set(weight_map.values())):
        # By name only, and by the stricter rules of Windows. Links are followed: a model hub's cache
        # is a folder of links.
        spelling = PureWindowsPath(shard)
        if spelling.anchor or ".." in spelling.parts or not shard.isprintable():
            raise InputError(f"{path}: the shard {shard!r} is outside the index's folder")
        if not (path.parent / shard).exists():
            raise InputError(f"{path.parent / shard}: this shard is missing; {path.name} lists it")
        shards[shard] = read_file(path.parent / shard)
    for name, shard in weight_map.items():
        if name not in shards[shard].tensors:
            raise InputError(f"{path.parent / shard}: lacks {name!r}, which {path.name} puts there")
    return _merge(path.parent, shards)


def _parse_index(path: Path) -> dict[str, str]:
    refuse_stand_in(path)
    file = TensorFile(path)
    if file.size > MAX_HEADER_BYTES:
        raise InputError(f"{path}: an index of {file.size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    try:
        # Given bytes, json.loads copes with a byte order mark and with UTF-16.
        return msgspec.convert(json.loads(file.read(0, file.size).tobytes()), _Index).weight_map
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: not an index of shards: {error}") from None


def _merge(folder: Path, shards: dict[str, Weights]) -> Weights:
    tensors: Entries = {}
    roles: dict[str, Role] = {}
    for shard, weights in shards.items():
        for name, tensor in weights.tensors.items():
            if name in tensors:
                raise InputError(f"{folder}: {name!r} is in both {tensors[name].shard} and {shard}")
            tensors[name] = replace(tensor, shard=shard)
        roles |= weights.roles
    return Weights(tensors, roles, tuple(note for weights in shards.values() for note in weights.notes))
