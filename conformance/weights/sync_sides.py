"""Opens the source, the target and the previous target of a sync, and brings them under one set of names."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from conformance.errors import blaming
from conformance.frameworks.saved_layout import SavedLayout
from conformance.tensors.casts import cast
from conformance.tensors.digests import Digest, Entries, identical
from conformance.tensors.name_map import Mapped, NameMap, apply_map
from conformance.tensors.names import require_common
from conformance.tensors.tensor import Bounds, LazyTensor
from conformance.weights.as_saved import computed, converted, with_live_names
from conformance.weights.early_snapshots import in_spelling_of, unrecorded
from conformance.weights.fusions import fitted_to, laid_out_like
from conformance.weights.merging import merged, needs_merging
from conformance.weights.reading.weights import Weights
from conformance.weights.scales import respelt, scaled_groups, with_scales
from conformance.weights.selection import ACROSS_KEYS, selected
from conformance.weights.sources import OpenedSource, as_saved, narrowed, open_source


class Sync(NamedTuple):
    sent: Weights
    mapped: Mapped
    received: Weights
    buffers: tuple[Entries, Entries]  # the non-persistent ones of each side, under the target's names
    olds: Entries
    unknown: set[str]  # what a snapshot cannot give: it left it out, or a library computes it when it saves
    bounds: dict[str, list[Bounds]]  # of what merging adapters has made, under the target's names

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
    first, second = _respelt(first, second), _respelt(second, first)
    raw, layouts = second.weights.tensors, list[SavedLayout]()
    first, second = _scaled(first, raw, name_map), _scaled(second, first.weights.tensors, name_map)
    if needs_merging(first.weights, second.weights, name_map):
        with blaming(first.label):
            first = first._replace(weights=merged(first.weights))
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
    olds, unknown = Entries(), set[str]()
    if previous is not None:
        old = _respelt(open_source(previous, "previous"), second)
        olds, unknown = _previous(_scaled_as_before(old, raw, second, name_map), received, layouts, patterns)
    unknown |= unrecorded(sent, received.tensors) | unrecorded(received, received.tensors)
    sent, targets = sent.persistent(), received.without(filter(name_map.ignores, received.tensors)).tensors
    fitted = fitted_to(mapped, targets)
    hints = [*fitted.notes, ACROSS_KEYS] if patterns else fitted.notes
    require_common(hints, source=fitted.tensors, target=received.tensors)
    return Sync(sent, fitted, received, buffers, olds, unknown, _bounds(sent, name_map, fitted, targets))


def _respelt(side: OpenedSource, other: OpenedSource) -> OpenedSource:
    return side._replace(weights=respelt(side.weights, other.weights.tensors))


def _scaled(side: OpenedSource, other: Entries, name_map: NameMap) -> OpenedSource:
    def is_paired(name: str) -> bool:
        return name in other or name_map.ignores(name)

    with blaming(side.label):
        groups = scaled_groups(side.weights.tensors, is_paired)
        return side._replace(weights=with_scales(side.weights, groups, is_paired))


def _scaled_as_before(
    old: OpenedSource, raw: Entries, target: OpenedSource, name_map: NameMap
) -> OpenedSource:
    """Digests of codes and scales give no values, but they do tell whether the target has changed."""
    now, before = target.weights.tensors, old.weights.tensors
    if not old.weights.has_digests:
        return _scaled(old, now, name_map)
    stand_ins = {}
    for name, group in scaled_groups(before, now.__contains__).items():
        is_same = all(part in raw and identical(before[part], raw[part]) for part in group.values())
        stand_ins[name] = now[name] if is_same and name in now else before[group["_scale"]]
    return old._replace(weights=replace(old.weights, tensors=before | stand_ins))


def _bounds(sent: Weights, name_map: NameMap, fitted: Mapped, targets: Entries) -> dict[str, list[Bounds]]:
    """Each bound goes the way of the tensors themselves."""
    names = [name for name in fitted.tensors if not sent.bounds.keys().isdisjoint(fitted.origins[name])]
    origins = {origin: sent.tensors[origin] for name in names for origin in fitted.origins[name]}
    wide = {name: cast(x, np.dtype(np.float64)) for name, x in origins.items() if isinstance(x, LazyTensor)}

    def arranged(way: int, end: int) -> Any:
        ends = {name: sent.bounds[name][way][end] for name in sent.bounds.keys() & wide}
        return fitted_to(apply_map(name_map, wide | ends), targets).tensors

    ways = [(arranged(way, 0), arranged(way, 1)) for way in range(len(next(iter(sent.bounds.values()), ())))]
    return {name: [(low[name], high[name]) for low, high in ways] for name in names}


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
    previous: OpenedSource, received: Weights, layouts: list[SavedLayout], patterns: tuple[str, ...]
) -> tuple[Entries, set[str]]:
    label, old, _ = previous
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
    if not old.has_digests:  # it may be the source as it was
        old = laid_out_like(old, received)
    return (in_spelling_of(received, old) if old.is_early else old.tensors), unknown


def _has_digests(weights: Weights, names: Iterable[str]) -> bool:
    return any(isinstance(weights.tensors.get(name), Digest) for name in names)
