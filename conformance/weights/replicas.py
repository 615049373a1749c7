"""Do all copies of a model agree?"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from conformance.errors import InputError
from conformance.frameworks.gathering import gathering
from conformance.results.check import CheckResult
from conformance.results.finding import Finding, status_of
from conformance.results.text import some
from conformance.tensors.arrays import loaded
from conformance.tensors.digests import Entries, digest
from conformance.tensors.names import fill_ties
from conformance.tensors.sharded import Sharded
from conformance.weights.fusions import laid_out_like
from conformance.weights.reading.weights import Weights
from conformance.weights.selection import Select, patterns_of, select_in_all
from conformance.weights.sources import OpenedSource, open_source
from conformance.weights.threads import in_threads, is_worth_a_thread


class _Copy(NamedTuple):
    """What one replica has of one tensor."""

    place: tuple[int, ...]  # of a shard; only those with the same one are copies of each other
    content: bytes
    has_nan: bool
    is_buffer: bool
    location: Hashable = None


def verify_replicas(*replicas: object, select: Select = (), group: Any = None) -> CheckResult:
    """Holds when all replicas have the same bits, and names those that do not.

    Args:
        *replicas: Two or more of anything that `snapshot` takes. Or one live model, on every rank of
            `torch.distributed`: the ranks are then compared, shard by shard, and all get the same result.
        select: Keys of a checkpoint, or globs over names, to check only a part.
        group: The process group whose ranks hold the replicas. By default, all ranks.
    """
    distributed, is_across_ranks = loaded("torch.distributed"), len(replicas) == 1
    has_ranks = distributed and distributed.is_available() and distributed.is_initialized()
    if len(replicas) < (1 if has_ranks else 2):
        raise InputError("give two replicas or more, or one on each rank of a process group")
    if group is not None and not is_across_ranks:
        raise InputError("with a group, give the one model that this rank holds")
    with gathering(), np.errstate(all="ignore"):
        opened = [open_source(each, f"replica {index}") for index, each in enumerate(replicas)]
        sides = _lined_up(opened, patterns_of(select))
        everything = {name: tensor for side in sides for name, tensor in side.tensors.items()}
        held = [_copies(side, fill_ties(side.tensors, everything), is_across_ranks) for side in sides]
    labels = [each.label for each in opened]
    if is_across_ranks:
        ranks = distributed.get_process_group_ranks(group or distributed.group.WORLD)
        labels, own, held = [f"rank {rank}" for rank in ranks], held[0], held * len(ranks)
        distributed.all_gather_object(held, own, group)
    names = dict.fromkeys(name for copies in held for name in copies)
    rows = [
        _row(name, [(label, x.get(name)) for label, x in zip(labels, held, strict=True)], is_across_ranks)
        for name in names
    ]
    return CheckResult(
        check="replicas",
        status=status_of(rows, evidence=any(row.state == "same" and row.group != "buffer" for row in rows)),
        diagnosis=tuple(_causes(rows)),
        notes=tuple(note for side in sides for note in side.notes),
        rows=tuple(rows),
    )


def _lined_up(opened: list[OpenedSource], patterns: tuple[str, ...]) -> list[Weights]:
    """All under the names of the first."""
    chosen = select_in_all([each.weights.persistent() for each in opened], patterns)
    sources = [source._replace(weights=weights) for source, weights in zip(opened, chosen, strict=True)]
    first = sources[0].meeting(set(chosen[-1].tensors), is_complete=True)
    others = (each.meeting(set(first.tensors), is_complete=True) for each in sources[1:])
    return [first, *(each if each.has_digests else laid_out_like(each, first) for each in others)]


def _copies(weights: Weights, tensors: Entries, is_across_ranks: bool) -> dict[str, _Copy]:
    def copy(name: str) -> _Copy:
        tensor, place = tensors[name], tuple[int, ...]()
        if is_across_ranks and isinstance(tensor, Sharded):
            place, tensor = tensor.place, tensor.local
        found = digest(tensor)
        content = hashlib.sha256(f"{found.dtype}{found.shape}".encode() + found.key).digest()
        location = None if is_across_ranks else weights.locations.get(name)
        return _Copy(place, content, bool(found.nans), weights.roles.get(name) == "buffer", location)

    copies = in_threads(copy, list(tensors), lambda name: is_worth_a_thread(tensors[name]))
    return dict(zip(tensors, copies, strict=True))


def _row(name: str, copies: list[tuple[str, _Copy | None]], is_across_ranks: bool) -> Finding:
    row = partial(Finding, stage="replicas", tensor=name)
    present = [(label, copy) for label, copy in copies if copy]
    if len(present) < len(copies) and not is_across_ranks:  # a pipeline's stages rightly hold other layers
        return row(state="missing", ok=False, cause=f"missing in {some(x for x, copy in copies if not copy)}")
    if broken := [label for label, copy in present if copy.has_nan]:
        return row(state="non-finite", ok=False, cause=f"NaN in {some(broken)}")
    camps: dict[Hashable, dict[bytes, list[str]]] = defaultdict(lambda: defaultdict(list))
    for label, copy in present:
        camps[copy.place][copy.content].append(label)
    if odd := [label for place in camps.values() for label in _outvoted(list(place.values()))]:
        if is_across_ranks and present[0][1].is_buffer:
            return row(state="ignored", ok=True, message="a buffer, which each rank may keep for itself")
        return row(state="diverged", ok=False, cause=f"differs in {some(odd)}")
    if len(camps) == len(present):
        return row(state="no evidence", ok=True, message="no two replicas hold the same part of it")
    if len(locations := {copy.location for _, copy in present}) == 1 and locations != {None}:
        return row(state="no evidence", ok=True, message="the replicas are the same file or the same memory")
    return row(state="same", ok=True, group="buffer" if present[0][1].is_buffer else "")


def _outvoted(camps: list[list[str]]) -> list[str]:
    """All but the largest camp, or all if there is a draw."""
    largest, *others = sorted(camps, key=len, reverse=True)
    is_draw = others and len(others[0]) == len(largest)
    return [label for camp in camps if is_draw or camp is not largest for label in camp]


def _causes(rows: list[Finding]) -> Iterator[str]:
    by_cause = defaultdict(list)
    for row in rows:
        by_cause[row.cause].append(row.tensor)
    yield from (f"{cause}: {some(names)}" for cause, names in by_cause.items() if cause)
    weights = [row for row in rows if row.state != "ignored" and row.group != "buffer"]
    if all(row.state == "no evidence" for row in weights):
        yield f"no evidence: {weights[0].message if weights else 'there are only buffers'}"
