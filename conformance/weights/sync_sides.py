"""Opens the source, the target and the previous target of a sync, and brings them under one set of names."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from conformance.errors import blaming
from conformance.frameworks.saved_layout import SavedLayout
from conformance.tensors.digests import Digest, Entries
from conformance.tensors.name_map import Mapped, NameMap, apply_map
from conformance.weights.as_saved import computed, converted, with_live_names
from conformance.weights.early_snapshots import in_spelling_of, unrecorded
from conformance.weights.reading.weights import Weights
from conformance.weights.selection import selected
from conformance.weights.sources import OpenedSource, as_saved, narrowed, open_source


class Sync(NamedTuple):
    sent: Weights
    mapped: Mapped
    received: Weights
    buffers: tuple[Entries, Entries]  # the non-persistent ones of each side, under the target's names
    olds: Entries
    unknown: set[str]  # what a snapshot cannot give: it left it out, or a library computes it when it saves

    def is_one_thing(self, names: Iterable[str]) -> bool:
        """Whether each of these tensors lies in the same memory, or the same file, on both sides."""
        sent, received = self.sent.locations, self.received.locations
        return all(
            sent.get(name) is not None and sent[name] == received.get(name)
            for name in names
            if name in self.mapped.tensors and name in self.received.tensors  # and not just through a tie
        )


def open_sync(
    source: object,
    target: object,
    previous: object,
    name_map: NameMap,
    map_name: str,
    patterns: tuple[str, ...],
) -> Sync:
    first, second = open_source(source, "source"), open_source(target, "target")
    layouts: list[SavedLayout] = []
    if not name_map.tensor:  # a map's rules are written for the names as they are
        first, second, layouts = as_saved(first, second)
    first, second = narrowed(first, second, patterns)
    with blaming(map_name):
        mapped = apply_map(name_map, first.weights.persistent().tensors)
    wanted = {origin for name in second.weights.tensors for origin in mapped.origins.get(name, (name,))}
    sent = first.meeting(wanted, is_complete=second.weights.is_complete)
    sent_buffers = _renamed(name_map, {name: sent.tensors[name] for name in sorted(sent.transient)})
    with blaming(map_name):
        mapped = apply_map(name_map, sent.persistent().tensors)
    received = second.meeting({*mapped.tensors, *sent_buffers}, is_complete=sent.is_complete)
    buffers = _paired_buffers(name_map, mapped.tensors | sent_buffers, set(sent_buffers), received)
    # A file may hold what a live model keeps as a non-persistent buffer.
    for name in buffers[0]:
        mapped.tensors.pop(name, None)
    received = received.without({*received.transient, *buffers[1]})
    olds, unknown = ({}, set[str]()) if previous is None else _previous(previous, received, layouts, patterns)
    unknown |= unrecorded(sent, received.tensors) | unrecorded(received, received.tensors)
    return Sync(sent.persistent(), mapped, received, buffers, olds, unknown)


def _renamed(name_map: NameMap, buffers: Entries) -> Entries:
    """A rule that rearranges tensors was written for the weights."""
    rules = tuple(rule for rule in name_map.tensor if rule.only_renames)
    return apply_map(NameMap(ignore=name_map.ignore, tensor=rules), buffers).tensors


def _paired_buffers(
    name_map: NameMap, sources: Entries, transient: set[str], received: Weights
) -> tuple[Entries, Entries]:
    either = transient | received.transient
    names = [
        name for name in received.tensors if name in either and name in sources and not name_map.ignores(name)
    ]
    return {name: sources[name] for name in names}, {name: received.tensors[name] for name in names}


def _previous(
    previous: object, received: Weights, layouts: list[SavedLayout], patterns: tuple[str, ...]
) -> tuple[Entries, set[str]]:
    label, old, _ = open_source(previous, "previous")
    old = replace(old.persistent(), unread={})
    unknown = unrecorded(old, received.tensors)
    for layout in layouts:
        fusions = [each for each in layout.conversions if each.inputs]
        impossible = [each for each in fusions if _has_digests(old, each.inputs)]
        old = converted(with_live_names(old, layout), (each for each in fusions if each not in impossible))
        unknown |= {name for each in impossible for name in each.saved}
        if wanted := computed([layout]).keys():  # of the target as it is now, so previous has to give its own
            made = {name: tensor for name, tensor in computed(old.layouts()).items() if name in wanted}
            old = replace(old, tensors=old.tensors | made)
            unknown |= wanted - old.tensors.keys()
    old = OpenedSource(label, selected(old, patterns, received)).meeting(
        set(received.tensors), is_complete=False
    )
    return (in_spelling_of(received, old) if old.is_early else old.tensors), unknown


def _has_digests(weights: Weights, names: Iterable[str]) -> bool:
    return any(isinstance(weights.tensors.get(name), Digest) for name in names)
