"""Opens whatever a user calls their weights."""

import os
from pathlib import Path

from conformance.errors import InputError, unknown
from conformance.weights.contents import Weights
from conformance.weights.files.folders import read_path
from conformance.weights.heap import retain_freed_chunks
from conformance.weights.names import plain_names
from conformance.weights.selection import Select, matching, patterns_of, selected
from conformance.weights.snapshots import Snapshot, capture, from_snapshot
from conformance.weights.state_dicts import from_tree


def snapshot(weights: object, *, digest: bool = False, select: Select = ()) -> Snapshot:
    """Copies the weights of a module, a pytree, a file or a folder.

    With `digest`, keeps eight bytes for every 65,536 elements instead. Checks against that are as
    exact, but count blocks and cannot say how large a change is.
    """
    return capture(open_weights(weights, "the weights", select), as_digests=digest)


def open_weights(source: object, argument: str, select: Select = ()) -> Weights:
    """Lazy tensors under names without wrappers. `argument` is what messages call the source.

    Two sources that are to be compared go through `open_pair`.
    """
    (weights,) = _open_all({argument: source}, select)
    return weights


def open_pair(select: Select = (), /, **sources: object) -> tuple[Weights, Weights]:
    """`open_pair(select, before=..., after=...)`: two sources, with their names lined up.

    Only together do they tell which model of a checkpoint is meant, or how a library renamed its tensors.
    """
    first, second = _open_all(sources, select)
    return first, second


def _open_all(sources: dict[str, object], select: Select) -> list[Weights]:
    patterns = patterns_of(select)
    opened = [_open(source, argument) for argument, source in sources.items()]
    for pattern in patterns:
        if not any(matching(pattern, weights) for weights in opened):
            raise unknown("key to select", pattern, [name for each in opened for name in each.tensors])
    return [selected(weights, patterns) for weights in opened]


def _open(source: object, argument: str) -> Weights:
    retain_freed_chunks()
    if isinstance(source, str | os.PathLike):
        if not os.fspath(source):  # an unset shell variable, which Path takes for the current folder
            raise InputError(f"{argument}: the path is empty")
        argument = os.fspath(source)
        found = read_path(Path(source))
    elif isinstance(source, Snapshot):
        found = from_snapshot(source)
    else:
        found = from_tree(source)
    if not found.tensors:
        raise InputError("; ".join([f"{argument}: holds no tensors", *found.notes]))
    plain = plain_names(found.tensors)
    return Weights(
        {plain[name]: tensor for name, tensor in found.tensors.items()},
        {plain[name]: role for name, role in found.roles.items()},
        tuple(f"{argument}: {note}" for note in found.notes),
    )
