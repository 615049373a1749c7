"""The verdict on each tensor of a sync."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import msgspec

from conformance.diagnosis.search import diagnose
from conformance.diagnosis.sync import Mistakes, cast_mistakes, layout_mistakes
from conformance.errors import InputError
from conformance.judge import judge
from conformance.judge.bits import ByBits, Exact
from conformance.results.finding import Finding, Place, TensorState
from conformance.results.text import non_finite
from conformance.tensors.casts import cast_as_in, holds_integers
from conformance.tensors.digests import Entry, digest, identical, is_quantised
from conformance.tensors.dtypes import is_integer
from conformance.tensors.name_map import Fusion
from conformance.tensors.quantised import grid_of
from conformance.tensors.tensor import Bounds, LazyTensor
from conformance.weights.rounded_rows import rounded_row
from conformance.weights.threads import in_threads, is_worth_a_thread


class Sent(NamedTuple):
    """One tensor that a sync should have carried."""

    name: str
    source: Entry  # in the target's layout, not yet cast
    target: Entry
    previous: Entry | None
    fusion: Fusion | None
    bounds: Sequence[Bounds]  # if the source is merged from adapters


def rows_of(items: Sequence[Sent], find_swap: Callable[[Entry], str]) -> Iterator[Finding]:
    """Tensors are compared side by side, and the few that differ are then explained in turn."""
    measured = in_threads(_measured, items, lambda x: is_worth_a_thread(x.source, x.target, x.previous))
    for item, found in zip(items, measured, strict=True):
        row = _exact_row(item, found, find_swap) if isinstance(found, ByBits) else found
        yield msgspec.structs.replace(row, group=item.target.shard or item.source.shard)


def is_rounded(item: Sent) -> bool:
    """Whether more than one target would be right."""
    ours, theirs = grid_of(item.source), grid_of(item.target)
    is_copy = is_quantised(item.source) and (
        not (ours and theirs) or (ours.kind, ours.block) == (theirs.kind, theirs.block)
    )
    return bool(item.bounds) or (is_quantised(item.target) and not is_copy)


def _measured(item: Sent) -> Finding | ByBits:
    name, source, target, previous, *_ = item
    row = partial(Finding, stage="synced", tensor=name)
    if source.shape != target.shape:
        cause = _first_that_fits(_layout_mistakes(item), target, 0)
        message = f"{list(target.shape)}, should be {list(source.shape)}"
        return row(state="wrong", ok=False, cause=cause, message=message)
    if is_integer(target.dtype) and not is_integer(source.dtype):
        message = f"{target.dtype} cannot hold {source.dtype}; if it is quantised, its scales were not found"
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
    if is_rounded(item):
        return rounded_row(name, source, target, previous, item.bounds)
    return judge(target, expected(item), Exact(previous), Place("synced", name))


def _exact_row(item: Sent, found: ByBits, find_swap: Callable[[Entry], str]) -> Finding:
    finding, source, previous = found.finding(), item.source, item.previous
    row = partial(msgspec.structs.replace, finding)
    # An infinity is faithful if the source has it too, as masks do. NaN never is.
    if found.nans or (found.infinities and found.infinities > digest(source).infinities):
        return row(state="non-finite", ok=False, message=non_finite(found.nans, found.infinities))
    if found.ok:
        return row(state="ok" if previous is None or found.updated else "no evidence")
    state, cause = _explain(item, found, find_swap)
    updated = f"; {found.updated:,} were updated" if state == "partly stale" else ""
    return row(state=state, cause=cause, message=finding.message + updated)


def expected(item: Sent) -> Entry:
    source, dtype = item.source, item.target.dtype
    if not isinstance(source, LazyTensor):
        if source.dtype != dtype:
            raise InputError(
                f"{item.name!r} is a digest of {source.dtype}, which cannot be cast to {dtype}; "
                "take digests of the target instead"
            )
        return source
    return cast_as_in(source, item.target)


def _explain(item: Sent, found: ByBits, find_swap: Callable[[Entry], str]) -> tuple[TensorState, str]:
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


def _layout_mistakes(item: Sent) -> Mistakes:
    if isinstance(item.source, LazyTensor):
        yield from layout_mistakes(item.source, item.target, item.fusion)


def _first_that_fits(mistakes: Mistakes, target: Entry, block: int) -> str:
    rounds = ([mistake] for mistake in mistakes)
    return "".join(diagnose(rounds, lambda written: identical(written, target, look_first=block)))
