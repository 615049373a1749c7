"""The verdict on a merged or quantised tensor, of which more than one would be right."""

from collections.abc import Sequence
from functools import partial

import msgspec

from conformance.errors import InputError
from conformance.judge import judge
from conformance.judge.norms import measure
from conformance.judge.roundings import Rounding
from conformance.results.finding import Finding, Place
from conformance.results.text import non_finite
from conformance.tensors import quantisers, values
from conformance.tensors.digests import Entry, digest, identical, is_quantised
from conformance.tensors.quantised import Grid, Quantised, grid_of
from conformance.tensors.tensor import Bounds, LazyTensor

_UNRELATED = 0.75  # a distance that no quantiser leaves


def rounded_row(
    name: str, source: Entry, target: Entry, previous: Entry | None, bounds: Sequence[Bounds]
) -> Finding:
    if not (isinstance(source, LazyTensor) and isinstance(target, LazyTensor)):
        raise InputError(
            f"{name!r} is merged or quantised, so a digest cannot show it right; take a full snapshot"
        )
    place, row = Place("synced", name), partial(Finding, stage="synced", tensor=name, ok=False)
    if not values.is_finite(target):
        held = digest(target)
        return row(state="non-finite", message=non_finite(held.nans, held.infinities))
    grid = grid_of(target)
    if isinstance(target, Quantised) and not grid:
        if (gap := measure(source, target).relative(0.0)) <= _UNRELATED:
            return row(state="doubtful", gap=gap, message=f"{gap:.1%} from the source, on an unknown grid")
        return row(state="wrong", message="far from the source")
    found = judge(target, source, Rounding(bounds), place)
    row = partial(msgspec.structs.replace, found.finding())
    is_old = previous is not None and _is_as_it_was(target, previous)
    if found.ok and grid and (count := quantisers.coarse_blocks(grid, source)):
        message = f"in {count:,} of {grid.scales.size:,} blocks, which hold next to nothing of the source"
        return row(state="wrong", ok=False, cause="scales too large", message=message)
    if found.ok:
        return row(state="no evidence" if is_old else "ok")
    if is_old:
        return row(state="stale")
    if cause := _stale_part(grid, grid_of(previous)):
        return row(state="partly stale", cause=cause)
    if found.is_near:
        return row(
            state="doubtful", message=f"{found.finding().message}, but all come within 16-bit rounding"
        )
    return row(state="wrong")


def _is_as_it_was(target: LazyTensor, previous: Entry) -> bool:
    """For a quantised target, `previous` may also be the old weights themselves."""
    if isinstance(previous, LazyTensor) and is_quantised(target) and not is_quantised(previous):
        return judge(target, previous, Rounding(), Place("synced", "")).ok
    return identical(target, previous)


def _stale_part(now: Grid | None, before: Grid | None) -> str:
    if now and before and identical(now.codes, before.codes):
        return "stale codes"
    return "stale scales" if now and before and identical(now.scales, before.scales) else ""
