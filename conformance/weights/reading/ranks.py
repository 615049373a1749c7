"""Reads a model of which each rank has saved its own DTensors, with `torch.save`."""

import re
from dataclasses import replace
from pathlib import Path

from conformance.errors import InputError, blaming
from conformance.tensors.digests import Entry
from conformance.tensors.sharded import Sharded, assembled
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
    """Of what several ranks hold alike, the copy in the first file is read."""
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
        shards = {each.place: each for each in reversed(held) if isinstance(each, Sharded)}
        with blaming(f"{paths[0].parent}: {name!r}"):
            tensors[name] = assembled(list(shards.values())) if shards else held[0]
        repeated += [name] * (len(held) > max(len(shards), 1))
    whole = replace(
        files[0],
        tensors=tensors,
        roles={name: role for weights in files for name, role in weights.roles.items()},
        parts={name: part for weights in files for name, part in weights.parts.items()},
    )
    return whole.noting("read from one rank, where several have a copy", repeated)
