"""Did a sync reach the target?"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from conformance.diagnosis.search import diagnose
from conformance.diagnosis.sync import Mistakes, cast_mistakes, layout_mistakes, swap_finder
from conformance.errors import InputError
from conformance.judge import judge
from conformance.judge.bits import ByBits, Exact
from conformance.results.check import CheckResult
from conformance.results.finding import Finding, Place, TensorState, grouped, status_of
from conformance.results.text import some
from conformance.tensors.casts import cast_as_in, holds_integers
from conformance.tensors.digests import Entries, Entry, digest, identical
from conformance.tensors.dtypes import is_integer
from conformance.tensors.name_map import Fusion, MapLike, NameMap, map_label, open_map
from conformance.tensors.names import fill_ties, is_stated_untied, require_common, share_memory, with_tied
from conformance.tensors.tensor import LazyTensor
from conformance.weights.early_snapshots import NOT_RECORDED
from conformance.weights.selection import ACROSS_KEYS, Select, patterns_of, ways_out
from conformance.weights.sync_sides import Sync, open_sync
from conformance.weights.transient import wrong_buffers

_ITSELF = "the target is the source itself"


class _Sent(NamedTuple):
    """One tensor that a sync should have carried."""

    name: str
    source: Entry  # in the target's layout, not yet cast
    target: Entry
    previous: Entry | None
    fusion: Fusion | None


def verify_synced(
    source: object,
    target: object,
    *,
    previous: object = None,
    map: MapLike | None = None,
    select: Select = (),
) -> CheckResult:
    """Holds when the target equals the source cast to the target's dtype, bit for bit.

    Args:
        source: The weights that were sent: a snapshot, or anything that `snapshot` takes.
        target: The weights that should have received them.
        previous: The target before the sync. It tells stale from wrong, and a sync that worked from
            one that had nothing to change.
        map: A TOML file or a dict of rules, for a target with other names or layouts.
        select: Keys of a checkpoint, or globs over names, to check only a part.
    """
    name_map = open_map(map)
    sides = open_sync(source, target, previous, name_map, map_label(map), patterns_of(select))
    sent, received, mapped = sides.sent, sides.received, sides.mapped
    require_common(
        [*mapped.notes, ACROSS_KEYS] if select else mapped.notes,
        source=mapped.tensors,
        target=received.tensors,
    )
    targets = fill_ties(received.tensors, mapped.tensors, received.ties_head)
    # Any of the three may be the one that knows of a tie.
    olds = fill_ties(fill_ties(sides.olds, mapped.tensors), targets)
    with np.errstate(all="ignore"):
        rows = [*_rows(name_map, sides, targets, olds), *wrong_buffers(*sides.buffers)]
    if sides.is_one_thing(row.tensor for row in rows if row.state == "ok"):
        rows = [_as_no_evidence(row, _ITSELF) for row in rows]
    notes = [*sent.notes, *received.notes, *mapped.notes]
    unmatched = (row.tensor for row in rows if row.state in ("missing", "unexpected", "non-finite"))
    notes += ways_out(unmatched, "choose the model with select=", sent, received)
    if share_memory(olds, targets):
        notes.append("previous is the target's own memory; take a snapshot of it before the sync")
    return CheckResult(
        check="synced",
        status=status_of(rows, evidence=any(row.state == "ok" for row in rows)),
        diagnosis=tuple(_causes(rows)),
        notes=tuple(notes),
        rows=tuple(rows),
    )


def _rows(name_map: NameMap, sides: Sync, targets: Entries, olds: Entries) -> Iterator[Finding]:
    sent, mapped = sides.sent.tensors, sides.mapped
    sources = fill_ties(mapped.tensors, targets, sides.sent.ties_head)
    checked = {origin for name in mapped.origins.keys() & targets for origin in mapped.origins[name]}
    second_names = with_tied(checked, sent) - checked  # a rule that rearranges one name unties the other
    find_swap = swap_finder(mapped.tensors)
    for name in targets | sources | dict.fromkeys(filter(name_map.ignores, sent)):
        row = partial(Finding, stage="synced", tensor=name)
        if name_map.ignores(name):
            yield row(state="ignored", ok=True)
        elif name not in sources:
            yield row(state="unexpected", ok=False, message="only in the target", group=targets[name].shard)
        elif name in targets:
            is_unknown = name in sides.unknown
            old = None if is_unknown else _previous(name, olds, targets[name])
            found = _row(_Sent(name, sources[name], targets[name], old, mapped.fusions.get(name)), find_swap)
            yield _as_no_evidence(found, NOT_RECORDED) if is_unknown else found
        elif second_names.issuperset(mapped.origins[name]) and not is_stated_untied(
            name, sides.received.ties_head
        ):
            yield row(state="ignored", ok=True, message="tied to a tensor that was checked")
        else:
            yield row(state="missing", ok=False, message="only in the source")


def _as_no_evidence(row: Finding, why: str) -> Finding:
    return msgspec.structs.replace(row, state="no evidence", message=why) if row.state == "ok" else row


def _previous(name: str, olds: Entries, target: Entry) -> Entry | None:
    old = olds.get(name)
    if olds and (old is None or (old.shape, old.dtype) != (target.shape, target.dtype)):
        had = "lacks it" if old is None else f"has {old.dtype} {list(old.shape)}"
        raise InputError(
            f"previous should be the target before the sync: for {name!r} the target has "
            f"{target.dtype} {list(target.shape)}, and previous {had}"
        )
    return old


def _row(item: _Sent, find_swap: Callable[[Entry], str]) -> Finding:
    name, source, target, previous, _ = item
    row = partial(Finding, stage="synced", tensor=name, group=target.shard or source.shard)
    if source.shape != target.shape:
        cause = _first_that_fits(_layout_mistakes(item), target, 0)
        message = f"{list(target.shape)}, should be {list(source.shape)}"
        return row(state="wrong", ok=False, cause=cause, message=message)
    if is_integer(target.dtype) and not is_integer(source.dtype):
        message = f"{target.dtype} cannot hold {source.dtype}; is it quantised?"
        return row(state="wrong", ok=False, message=message)
    if source.dtype.kind == "c" != target.dtype.kind:
        return row(state="wrong", ok=False, message=f"{target.dtype} cannot hold an imaginary part")
    if (
        is_integer(source.dtype)
        and isinstance(source, LazyTensor)
        and not holds_integers(source, target.dtype)
    ):
        return row(
            state="wrong", ok=False, message=f"{target.dtype} cannot hold the source's {source.dtype} values"
        )
    if not target.size:
        return row(state="no evidence", ok=True, message="no elements")
    found = judge(target, _expected(item), Exact(previous), Place("synced", name))
    finding = found.finding()
    row = partial(msgspec.structs.replace, finding, group=target.shard or source.shard)
    # An infinity is faithful if the source has it too, as masks do. NaN never is.
    if found.nans or (found.infinities and found.infinities > digest(source).infinities):
        message = f"{found.nans:,} NaN and {found.infinities:,} infinite"
        return row(state="non-finite", ok=False, message=message)
    if found.ok:
        return row(state="ok" if previous is None or found.updated else "no evidence")
    state, cause = _explain(item, found, find_swap)
    updated = f"; {found.updated:,} were updated" if state == "partly stale" else ""
    return row(state=state, cause=cause, message=finding.message + updated)


def _expected(item: _Sent) -> Entry:
    source, dtype = item.source, item.target.dtype
    if not isinstance(source, LazyTensor):
        if source.dtype != dtype:
            raise InputError(
                f"{item.name!r} is a digest of {source.dtype}, which cannot be cast to {dtype}; "
                "take digests of the target instead"
            )
        return source
    return cast_as_in(source, item.target)


def _explain(item: _Sent, found: ByBits, find_swap: Callable[[Entry], str]) -> tuple[TensorState, str]:
    only_stale = found.stale == found.differing
    if only_stale and not found.updated:
        return "stale", ""
    # A mistake that the last sync made too leaves most elements as they were, so it looks stale.
    casts = cast_mistakes(item.source, item.target.dtype) if isinstance(item.source, LazyTensor) else ()
    if cause := _first_that_fits(chain(casts, _layout_mistakes(item)), item.target, found.first_block):
        return "wrong", cause
    if only_stale:
        return "partly stale", ""
    if cause := find_swap(item.target):
        return "wrong", cause
    # The block in which a copy stopped is neither old nor new.
    is_torn = found.unit == "blocks" and found.stale and found.differing == found.stale + 1
    return "partly stale" if is_torn else "wrong", ""


def _layout_mistakes(item: _Sent) -> Mistakes:
    if isinstance(item.source, LazyTensor):
        yield from layout_mistakes(item.source, item.target, item.fusion)


def _first_that_fits(mistakes: Mistakes, target: Entry, block: int) -> str:
    rounds = ([mistake] for mistake in mistakes)
    return "".join(diagnose(rounds, lambda written: identical(written, target, look_first=block)))


def _causes(rows: list[Finding]) -> Iterator[str]:
    def is_all_stale(group: list[Finding]) -> bool:
        return {row.state for row in group} - {"no evidence", "ignored"} == {"stale"}

    if {row.state for row in rows} <= {"no evidence", "ignored"}:
        if any(row.message == _ITSELF for row in rows):
            yield "no evidence: the source and the target are the same file or the same memory"
        elif unknown := [row.tensor for row in rows if row.message == NOT_RECORDED]:
            yield f"no evidence: the snapshot does not hold {some(unknown)}; pass a saved copy instead"
        else:
            yield "no evidence: after the cast, the source is what the target held already"
        return
    if is_all_stale(rows):
        yield "no sync: the target is as it was"
        return
    stale_shards = [shard for shard, group in grouped(rows).items() if shard and is_all_stale(group)]
    if stale_shards:
        yield f"stale shard: {some(stale_shards)}"
    by_cause = defaultdict(list)
    for row in rows:
        if not row.ok and row.group not in stale_shards:
            cause = "swapped" if row.cause.startswith("swapped") else row.cause or row.state
            by_cause[cause].append(row.tensor)
    yield from (f"{cause}: {some(names)}" for cause, names in by_cause.items())
