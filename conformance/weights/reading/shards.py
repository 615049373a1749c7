"""Reads a model that is stored in several files, with an index or without."""

import json
import re
from dataclasses import replace
from pathlib import Path

import msgspec

from conformance.errors import InputError
from conformance.tensors.formats.libraries import is_inside
from conformance.tensors.formats.safetensors_file import read_small
from conformance.weights.reading.one_file import read_file, refuse_stand_in
from conformance.weights.reading.ranks import from_ranks, stem_of_shard
from conformance.weights.reading.weights import Weights

NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.[\w.]+)", re.IGNORECASE)


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str | list[str]]  # Keras lists the shards of each layer


def read_files(paths: list[Path]) -> Weights:
    """An index, one file, or the files that make one model."""
    if paths[0].suffix.lower() == ".json":
        return _read_index(paths[0])
    if numbered := [path for path in paths if NUMBERED.fullmatch(path.name)]:
        _require_every_number(numbered)
    if all(map(stem_of_shard, paths)):
        return from_ranks(paths)
    if len(paths) == 1:
        return read_file(paths[0])
    return _from_shards(paths[0].parent, {path.name: read_file(path) for path in paths})


def merged(folder: Path, sources: list[Weights]) -> Weights:
    whole = Weights({}, notes=tuple(note for weights in sources for note in weights.notes))
    for weights in sources:
        for name in weights.tensors.keys() & whole.tensors.keys():
            first, second = (each.tensors[name].shard or "the model" for each in (whole, weights))
            raise InputError(f"{folder}: {name!r} is in both {first} and {second}")
        whole.tensors.update(weights.tensors)
        whole.roles.update(weights.roles)
        whole.parts.update(weights.parts)
        whole.locations.update(weights.locations)
        whole.unread.update(weights.unread)
    transient = frozenset(name for weights in sources for name in weights.transient)
    left_out = tuple(key for weights in sources for key in weights.left_out)
    return replace(whole, transient=transient, left_out=left_out)


def _from_shards(folder: Path, shards: dict[str, Weights]) -> Weights:
    def marked(shard: str, weights: Weights) -> Weights:
        tensors = {name: replace(x, shard=shard) for name, x in weights.tensors.items()}
        return replace(weights, tensors=tensors)

    return merged(folder, [marked(shard, weights) for shard, weights in shards.items()])


def _require_every_number(shards: list[Path]) -> None:
    matches = filter(None, (NUMBERED.fullmatch(path.name) for path in shards))
    series = {(match[1], len(match[2]), match[3], int(match[4])) for match in matches}
    for head, digits, tail, total in series:
        first = 0 if shards[0].with_name(f"{head}{0:0{digits}}{tail}") in shards else 1
        for number in range(first, first + total):
            if (path := shards[0].with_name(f"{head}{number:0{digits}}{tail}")) not in shards:
                raise InputError(f"{path}: this shard is missing")


def _read_index(path: Path) -> Weights:
    weight_map = parse_index(path)
    shards = {}
    for shard in sorted({shard for _, shard in weight_map}):
        if not is_inside(shard):
            raise InputError(f"{path}: the shard {shard!r} is outside the index's folder")
        if not (path.parent / shard).exists():
            raise InputError(f"{path.parent / shard}: this shard is missing; {path.name} lists it")
        shards[shard] = read_file(path.parent / shard)
    for name, shard in weight_map:
        if name not in shards[shard].tensors and not shard.endswith(".weights.h5"):
            raise InputError(f"{path.parent / shard}: lacks {name!r}, which {path.name} puts there")
    return _from_shards(path.parent, shards)


def parse_index(path: Path) -> list[tuple[str, str]]:
    """Each name with a shard that holds it."""
    refuse_stand_in(path)
    text = read_small(path, "an index")
    try:
        # Given bytes, json.loads copes with a byte order mark and with UTF-16.
        index = msgspec.convert(json.loads(text), _ShardIndex).weight_map
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: not an index of shards: {error}") from None
    return [(name, shard) for name, x in index.items() for shard in ([x] if isinstance(x, str) else x)]
