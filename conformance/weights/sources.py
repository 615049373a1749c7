"""Opens whatever a user calls their weights."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from conformance.errors import InputError, blaming
from conformance.frameworks.gathering import gathering
from conformance.frameworks.saved_layout import SavedLayout
from conformance.tensors.names import plain_names, unwrapped
from conformance.tensors.tensor import retain_freed_chunks
from conformance.weights.as_saved import made_alike
from conformance.weights.early_snapshots import bridged
from conformance.weights.fusions import laid_out_like
from conformance.weights.model_keys import lined_up
from conformance.weights.reading.folders import read_path
from conformance.weights.reading.state_dicts import from_tree
from conformance.weights.reading.weights import Weights
from conformance.weights.selection import Select, patterns_of, select_in_all
from conformance.weights.snapshots import Snapshot, capture, from_snapshot


class OpenedSource(NamedTuple):
    label: str  # its path, or else the argument that it was given as
    weights: Weights
    path: Path | None = None

    def meeting(self, names: set[str], *, is_complete: bool) -> Weights:
        """Lined up with the other side's names, and with the label on its notes."""
        with blaming(self.label):
            weights = lined_up(self.weights, names, is_complete=is_complete)
        return replace(weights, notes=tuple(f"{self.label}: {note}" for note in weights.notes))


def snapshot(weights: object, *, digest: bool = False, select: Select = ()) -> Snapshot:
    """Copies weights as they are now, to check a later step or sync against.

    Args:
        weights: A module, a pytree, a checkpoint, a snapshot, or the path of a file or a folder.
        digest: Keep only eight bytes for every 65,536 elements. Checks against that are as exact, but
            count blocks, and cannot say how large a change is.
        select: Keys of a checkpoint, or globs over names, to copy only a part.
    """
    with gathering():
        (chosen,) = select_in_all([open_source(weights, "the weights").weights], patterns_of(select))
        return capture(chosen, as_digests=digest)


def open_weights(source: object, argument: str) -> Weights:
    """Lazy tensors under names without wrappers. `argument` is what messages call the source.

    Two sources that are to be compared go through `open_pair`.
    """
    label, weights, _ = open_source(source, argument)
    return OpenedSource(label, weights.persistent()).meeting(set(), is_complete=False)


def open_pair(select: Select = (), /, **sources: object) -> tuple[Weights, Weights]:
    """`open_pair(select, before=..., after=...)`: two sources, with their names lined up.

    Only together do they tell which model of a checkpoint is meant, or how a library renamed its tensors.
    """
    sides = [open_source(source, argument) for argument, source in sources.items()]
    first, second, _ = as_saved(*(side._replace(weights=side.weights.persistent()) for side in sides))
    first, second = narrowed(first, second, patterns_of(select))
    one = first.meeting(set(second.weights.tensors), is_complete=second.weights.is_complete)
    other = second.meeting(set(one.tensors), is_complete=one.is_complete)
    # Parts are judged rather than their whole, which would hide one that is dead. A digest stays as it is.
    if not other.has_digests:
        other = laid_out_like(other, one, only_finer=not one.has_digests)
    return one if one.has_digests else laid_out_like(one, other), other


def open_source(source: object, argument: str) -> OpenedSource:
    retain_freed_chunks()
    path = None
    if isinstance(source, str | os.PathLike):
        if not os.fspath(source):  # an unset shell variable, which Path takes for the current folder
            raise InputError(f"{argument}: the path is empty")
        argument, path = os.fspath(source), Path(source)
        found = replace(read_path(path), is_complete=True)
    elif isinstance(source, Snapshot):
        found = from_snapshot(source)
    else:
        found = from_tree(source)
    if found.transient == found.tensors.keys():
        hints = ["an iterator can be read only once"] if isinstance(source, Iterator) else found.notes
        raise InputError("; ".join([f"{argument}: holds no tensors", *hints]))
    parts = {name: part._replace(prefix=unwrapped(part.prefix)) for name, part in found.parts.items()}
    return OpenedSource(argument, replace(found, parts=parts).renamed(plain_names(found.tensors)), path)


def narrowed(
    first: OpenedSource, second: OpenedSource, patterns: tuple[str, ...]
) -> tuple[OpenedSource, OpenedSource]:
    one, other = select_in_all([first.weights, second.weights], patterns)
    return first._replace(weights=bridged(one, other)), second._replace(weights=bridged(other, one))


def as_saved(
    first: OpenedSource, second: OpenedSource
) -> tuple[OpenedSource, OpenedSource, list[SavedLayout]]:
    """Where one is a live model and the other is what its library saves, makes them alike.

    Also gives what was done to the second.
    """
    one, other, used = made_alike(first.weights, second.weights, second.path)
    other, one, more = made_alike(other, one, first.path)
    layouts = [layout._replace(conversions=()) for layout in used] + more
    return first._replace(weights=one), second._replace(weights=other), layouts
