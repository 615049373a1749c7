"""Non-persistent buffers, such as `inv_freq`. No sync sends them, and a model is wrong if they are."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from conformance.results.finding import Finding
from conformance.tensors.casts import cast
from conformance.tensors.digests import Entries, Entry, digest, identical
from conformance.tensors.dtypes import is_integer, precision
from conformance.tensors.tensor import Array, LazyTensor


def wrong_buffers(sources: Entries, targets: Entries) -> Iterator[Finding]:
    """A right one has no row, as it is no evidence of a sync."""
    for name in filter(sources.__contains__, targets):
        source, target = sources[name], targets[name]
        if identical(source, target):
            continue
        row = partial(Finding, stage="synced", tensor=name, ok=False, message="a non-persistent buffer")
        sent, held = digest(source), digest(target)
        if (held.nans and not sent.nans) or (
            held.infinities and not sent.infinities and sent.dtype == held.dtype
        ):
            yield row(state="non-finite")
        elif source.shape != target.shape or sent.all_zero:
            continue  # a cache of another length, or one that only the target has used
        elif held.all_zero:
            yield row(state="wrong", cause="all zero")
        elif _differ(source, target):
            yield row(state="wrong")


def _differ(first: Entry, second: Entry) -> bool:
    """Each side builds these for itself, so either may have the narrower dtype."""
    if first.dtype == second.dtype:
        return True
    narrow, wide = sorted((first, second), key=lambda each: precision(each.dtype))
    if isinstance(narrow, LazyTensor) and isinstance(wide, LazyTensor):
        return not all(map(_could_be_one_number, narrow.chunks(), wide.chunks()))
    holds_it = wide.dtype.itemsize > narrow.dtype.itemsize
    return holds_it and isinstance(wide, LazyTensor) and not identical(cast(wide, narrow.dtype), narrow)


def _could_be_one_number(first: Array, second: Array) -> bool:
    """Whether some number rounds to both, in every element: fp16 and bf16 are no casts of each other."""
    if "c" in (first.dtype.kind, second.dtype.kind):
        return bool((first == second.astype(first.dtype)).all())
    steps = (
        0 if is_integer(each.dtype) else np.spacing(np.abs(each)).astype(np.float64)
        for each in (first, second)
    )
    apart = np.abs(first.astype(np.float64) - second.astype(np.float64))
    # Masks hold the lowest number of their dtype, or overflow in a narrower one.
    return bool(((apart <= sum(steps) / 2) | (_at_limit(first) * _at_limit(second) > 0)).all())


def _at_limit(values: Array) -> Array:
    """1 or -1 for the largest numbers and the infinities, and else 0."""
    if is_integer(values.dtype):
        return np.zeros(values.shape)
    sizes = np.abs(values)
    signs: Array = np.sign(values.astype(np.float64))
    return np.where(np.isfinite(sizes + np.spacing(sizes)), 0, signs)
