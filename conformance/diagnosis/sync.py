"""Names what went wrong in a sync, by making each usual mistake and seeing which gives the target."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import permutations

from conformance.diagnosis.search import Suspect
from conformance.results.text import some
from conformance.tensors import views
from conformance.tensors.casts import cast, truncate
from conformance.tensors.digests import Entries, Entry, digest
from conformance.tensors.dtypes import BFLOAT16, FLOAT16, Dtype, is_integer, precision
from conformance.tensors.name_map import Fusion, rearrange
from conformance.tensors.tensor import LazyTensor, Shape

Mistakes = Iterator[Suspect[LazyTensor]]  # a cause, and the target that it would give
_MOST_PARTS = 4  # gate and up; q, k and v; an LSTM's gates


def cast_mistakes(source: LazyTensor, dtype: Dtype) -> Mistakes:
    if any(is_integer(each) or each.kind == "c" for each in (source.dtype, dtype)):
        return
    if precision(dtype) < precision(source.dtype):
        yield "truncating cast", truncate(source, dtype)
    for label, detour in {"fp16": FLOAT16, "bf16": BFLOAT16}.items():
        if detour not in (source.dtype, dtype):
            yield f"cast through {label}", cast(cast(source, detour), dtype)


def layout_mistakes(source: LazyTensor, target: Entry, fusion: Fusion | None) -> Mistakes:
    for cause, layout in _layouts(source, fusion):
        if layout.size == target.size and layout.shape == target.shape:
            yield cause, cast(layout, target.dtype)


def swap_finder(sources: Entries) -> Callable[[Entry], str]:
    """Gives a function that says whose values a target tensor holds instead of its own, if anyone's."""

    @cache
    def owners(shape: Shape, dtype: Dtype) -> dict[bytes, list[str]]:
        index = defaultdict(list)
        for name, source in sources.items():
            if source.shape == shape:
                index[digest(cast(source, dtype) if isinstance(source, LazyTensor) else source).key].append(
                    name
                )
        return index

    def find(target: Entry) -> str:
        found = digest(target)
        if found.all_zero:  # it would match every bias that starts at zero
            return "all zero"
        names = owners(target.shape, target.dtype).get(found.key)
        return f"swapped with {some(names)}" if names else ""

    return find


def _layouts(source: LazyTensor, fusion: Fusion | None) -> Mistakes:
    rank = len(source.shape)
    if rank == 2:
        yield "transposed", views.transpose(source)
        yield "transposed, then reshaped", views.reshape(views.transpose(source), source.shape)
    yield "reshaped instead of transposed", views.reshape(source, source.shape[::-1])
    if rank > 2:
        yield "last two axes transposed", views.transpose(source, (*range(rank - 2), rank - 1, rank - 2))
    if fusion and len(fusion.parts) <= _MOST_PARTS:
        labels, parts = _short_labels(list(fusion.parts)), list(fusion.parts.values())
        for order in _reorderings(len(parts)):
            (fused,) = rearrange(fusion.rule, [parts[index] for index in order])
            yield f"parts in the order {', '.join(labels[index] for index in order)}", fused
    # Fused on both sides, so no map tells of its parts.
    for axis in sorted({0, rank - 1}) if rank else ():
        for count in range(2, _MOST_PARTS + 1):
            if source.shape[axis] % count == 0:
                parts = views.split(source, axis, [source.shape[axis] // count] * count)
                for order in _reorderings(count):
                    cause = (
                        f"parts in the order {', '.join(str(index + 1) for index in order)} along axis {axis}"
                    )
                    yield cause, views.join([parts[index] for index in order], axis)


def _reorderings(count: int) -> list[tuple[int, ...]]:
    return list(permutations(range(count)))[1:]


def _short_labels(names: Sequence[str]) -> list[str]:
    """attn.q.weight, attn.k.weight → q, k"""
    words = [name.split(".") for name in names]
    if len(set(map(len, words))) > 1:
        return list(names)
    telling = [column for column in zip(*words, strict=True) if len(set(column)) > 1]
    return [".".join(label) for label in zip(*telling, strict=True)]
