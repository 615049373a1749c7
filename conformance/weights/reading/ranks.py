"""Reads a model of which each rank has saved its own DTensors, with `torch.save`."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from conformance.errors import InputError, blaming
from conformance.tensors.digests import Entry
from conformance.tensors.dtypes import bits
from conformance.tensors.sharded import Sharded, assembled
from conformance.tensors.tensor import Array, LazyTensor
from conformance.weights.reading.one_file import read_file
from conformance.weights.reading.weights import Weights

# The number after `rank`, or else the last one.
_RANK = re.compile(r"[._-]?(world_size_\d+_)?(rank[_-]?\d+(-of-\d+)?|(?<!\d)\d+(-of-\d+)?(?=\D*$)(?!.*rank))")


def stem_of_shard(path: Path) -> str:
    """What the files of all ranks have in common, such as `model`. Nothing for another kind of file."""
    stem, numbers = _RANK.subn("", path.stem, count=1)
    if not (numbers and path.is_file()):
        return ""
    with path.open("rb") as stream:
        return (stem or "model") if b"\nDTensor\n" in stream.read(1 << 20) else ""


def from_ranks(paths: list[Path]) -> Weights:
    """Of a plain tensor, such as a buffer that each rank keeps for itself, the first file's is read."""
    files = [read_file(path) for path in paths]
    seats = {tuple(x.cuts for x in weights.tensors.values() if isinstance(x, Sharded)) for weights in files}
    if len(seats) < len(files) and "rank" not in paths[0].name:  # the number may be that of a step
        raise InputError(
            f"{paths[0].parent}: two files hold the same rank's shards; keep one save to a folder"
        )
    copies: dict[str, list[Entry]] = {}
    for weights in files:
        for name, tensor in weights.tensors.items():
            copies.setdefault(name, []).append(tensor)
    tensors, repeated = {}, []
    for name, held in copies.items():
        places: dict[tuple[int, ...], list[Sharded]] = {}
        for each in held:
            if isinstance(each, Sharded):
                places.setdefault(each.place, []).append(each)
        with blaming(where := f"{paths[0].parent}: {name!r}"):
            tensors[name] = assembled([_agreed(x, where) for x in places.values()]) if places else held[0]
        repeated += [name] * (len(held) > 1 and not places)
    whole = replace(
        files[0],
        tensors=tensors,
        roles={name: role for weights in files for name, role in weights.roles.items()},
        parts={name: part for weights in files for name, part in weights.parts.items()},
    )
    return whole.noting("read from one rank, where several have a copy", repeated)


def _agreed(copies: list[Sharded], where: str) -> Sharded:
    def read(start: int, stop: int) -> Array:
        first, *others = (each.local.read(start, stop) for each in copies)
        if not all(np.array_equal(bits(first), bits(other)) for other in others):
            raise InputError(f"{where} differs between ranks that should hold the same shard")
        return first

    return replace(copies[0], local=LazyTensor(copies[0].local.shape, copies[0].dtype, read))
