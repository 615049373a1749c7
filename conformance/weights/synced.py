"""Did a sync reach the target?"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import msgspec
import numpy as np

from conformance.diagnosis.sync import swap_finder
from conformance.errors import InputError
from conformance.frameworks.gathering import gathering
from conformance.results.check import CheckResult
from conformance.results.finding import Finding, grouped, status_of
from conformance.results.text import some
from conformance.tensors.digests import Digest, Entries, Entry, is_quantised
from conformance.tensors.name_map import MapLike, NameMap, map_label, open_map
from conformance.tensors.names import fill_ties, is_stated_untied, share_memory, with_tied
from conformance.weights.early_snapshots import NOT_RECORDED
from conformance.weights.selection import Select, patterns_of, ways_out
from conformance.weights.sync_rows import Sent, rows_of
from conformance.weights.sync_sides import Sync, open_sync
from conformance.weights.transient import wrong_buffers

_ASK_PREVIOUS = "pass the target as it was before the sync as `previous`, which shows whether it is stale"
_ITSELF = "the target is the source itself"


def verify_synced(
    source: object,
    target: object,
    *,
    previous: object = None,
    map: MapLike | None = None,
    select: Select = (),
) -> CheckResult:
    """Holds when the target equals the source cast to the target's dtype, bit for bit.

    A quantised target, or one with the source's LoRA adapters merged in, has to be a correct rounding.

    Args:
        source: The weights that were sent: a snapshot, or anything that `snapshot` takes.
        target: The weights that should have received them.
        previous: The target before the sync. It tells stale from wrong, and a sync that worked from
            one that had nothing to change.
        map: A TOML file or a dict of rules, for a target with other names or layouts.
        select: Keys of a checkpoint, or globs over names, to check only a part.
    """
    name_map = open_map(map)
    with gathering():
        sides = open_sync(source, target, previous, name_map, map_label(map), patterns_of(select))
        return judged(sides, name_map)[0]


def judged(sides: Sync, name_map: NameMap) -> tuple[CheckResult, list[Sent]]:
    """Also gives the tensors that both sides have."""
    sent, received, mapped = sides.sent, sides.received, sides.mapped
    targets = fill_ties(received.tensors, mapped.tensors, received.ties_head)
    # Any of the three may be the one that knows of a tie.
    olds = fill_ties(fill_ties(sides.olds, mapped.tensors), targets)
    found = list(_paired(name_map, sides, targets, olds))
    items = [each for each in found if isinstance(each, Sent)]
    with np.errstate(all="ignore"):
        verdicts = rows_of(items, swap_finder(mapped.tensors))
        rows = [next(verdicts) if isinstance(each, Sent) else each for each in found]
        rows = [_as_no_evidence(row, NOT_RECORDED) if row.tensor in sides.unknown else row for row in rows]
        rows = [_with_scale_of_adapter(row, sides) for row in rows]
        rows += wrong_buffers(*sides.buffers)
    if sides.is_one_thing(row.tensor for row in rows if row.state == "ok"):
        rows = [_as_no_evidence(row, _ITSELF) for row in rows]
    notes = [*sent.notes, *received.notes, *mapped.notes]
    unmatched = (row.tensor for row in rows if row.state in ("missing", "unexpected", "non-finite"))
    notes += ways_out(unmatched, "choose the model with select=", sent, received)
    if share_memory(olds, targets):
        notes.append("previous is the target's own memory; take a snapshot of it before the sync")
    result = CheckResult(
        check="synced",
        status=status_of(rows, evidence=any(row.state == "ok" for row in rows)),
        diagnosis=tuple(causes(rows)),
        advice=(_ASK_PREVIOUS,) if not olds and any(x.state == "doubtful" and x.share for x in rows) else (),
        notes=tuple(notes),
        rows=tuple(rows),
    )
    return result, items


def _paired(name_map: NameMap, sides: Sync, targets: Entries, olds: Entries) -> Iterator[Sent | Finding]:
    """Each tensor with its partner, or else its row."""
    sent, mapped = sides.sent.tensors, sides.mapped
    sources = fill_ties(mapped.tensors, targets, sides.sent.ties_head)
    checked = {origin for name in mapped.origins.keys() & targets for origin in mapped.origins[name]}
    second_names = with_tied(checked, sent) - checked  # a rule that rearranges one name unties the other
    for name in targets | sources | dict.fromkeys(filter(name_map.ignores, sent)):
        row = partial(Finding, stage="synced", tensor=name)
        if name_map.ignores(name):
            yield row(state="ignored", ok=True)
        elif name not in sources:
            yield row(state="unexpected", ok=False, message="only in the target", group=targets[name].shard)
        elif name in targets:
            old = None if name in sides.unknown else _previous(name, olds, targets[name])
            yield Sent(
                name, sources[name], targets[name], old, mapped.fusions.get(name), sides.bounds.get(name, ())
            )
        elif second_names.issuperset(mapped.origins[name]) and not is_stated_untied(
            name, sides.received.ties_head
        ):
            yield row(state="ignored", ok=True, message="tied to a tensor that was checked")
        else:
            yield row(state="missing", ok=False, message="only in the source")


def _with_scale_of_adapter(row: Finding, sides: Sync) -> Finding:
    """No tensor holds it, so no sync sends it."""
    due, held = (side.adapters.get(row.tensor) for side in (sides.sent, sides.received))
    if not (row.ok and due and held and due.scale and held.scale and due.scale != held.scale):
        return row
    message = f"{held.scale:g}, should be {due.scale:g}"
    return msgspec.structs.replace(row, state="wrong", ok=False, cause="another LoRA scale", message=message)


def _as_no_evidence(row: Finding, why: str) -> Finding:
    return msgspec.structs.replace(row, state="no evidence", message=why) if row.state == "ok" else row


def _previous(name: str, olds: Entries, target: Entry) -> Entry | None:
    old = olds.get(name)
    if old is not None and is_quantised(target) and (isinstance(old, Digest) or old.shape == target.shape):
        return old
    if olds and (old is None or (old.shape, old.dtype) != (target.shape, target.dtype)):
        had = "lacks it" if old is None else f"has {old.dtype} {list(old.shape)}"
        raise InputError(
            f"previous should be the target before the sync: for {name!r} the target has "
            f"{target.dtype} {list(target.shape)}, and previous {had}"
        )
    return old


def causes(rows: list[Finding]) -> Iterator[str]:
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
