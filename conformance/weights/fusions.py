"""Pairs fused tensors with their parts by name: query, key and value; gate and up; a layer's experts.

Either way the elements lie in one order, expert by expert and part by part. So one side is laid end to end,
and cut where the other is.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, product
from typing import NamedTuple

from conformance.errors import InputError
from conformance.tensors import views
from conformance.tensors.digests import Entries, Entry
from conformance.tensors.name_map import Fusion, Mapped, Rule
from conformance.tensors.tensor import LazyTensor, Shape
from conformance.weights.reading.weights import Weights

# The words for a whole, then those for each of its parts.
_FAMILIES = (
    (
        "qkv_proj qkv to_qkv wqkv Wqkv W_pack in_proj",
        "q_proj q to_q wq query",
        "k_proj k to_k wk key",
        "v_proj v to_v wv value",
    ),
    ("gate_up_proj w13", "gate_proj w1", "up_proj w3"),
    ("fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    ("down_proj w2",),
)
_WORDS = {word: (family, part) for family in _FAMILIES for part, x in enumerate(family) for word in x.split()}
_NAME = re.compile(r"(?P<layer>([^.]*\.)*?)(?P<word>[^.]+?)([._](?P<kind>(weight|bias)\w*))?", re.DOTALL)
_EXPERT = re.compile(r"(?<=experts\.)(\d{1,6})\.$")
_MIXTURE = re.compile(r"(?<![^.])block_sparse_moe\.")  # Mixtral's name on disk for its `mlp`


class _Member(NamedTuple):
    expert: int  # -1 for all
    part: int  # 0 for the whole
    name: str


class _Made(NamedTuple):
    name: str
    tensor: Entry
    origins: tuple[str, ...]


def fitted_to(mapped: Mapped, targets: Mapping[str, Entry]) -> Mapped:
    """With the tensors that found no partner fused or split as the targets are."""
    made = list(_remade(mapped.tensors, targets))
    used = {origin for each in made for origin in each.origins}
    fitted = replace(mapped, tensors={name: x for name, x in mapped.tensors.items() if name not in used})
    for name, tensor, origins in made:
        fitted.tensors[name] = tensor
        fitted.origins[name] = tuple(first for origin in origins for first in mapped.origins[origin])
        parts = {x: part for x in origins if isinstance(part := mapped.tensors[x], LazyTensor)}
        if len(parts) > 1 and {len(part.shape) for part in parts.values()} == {len(tensor.shape)}:
            fitted.fusions[name] = Fusion(Rule(origins, name), parts)
    return fitted


def laid_out_like(weights: Weights, other: Weights, *, only_finer: bool = False) -> Weights:
    made = list(_remade(weights.tensors, other.tensors, only_finer))
    rest = weights.without(origin for each in made for origin in each.origins)
    roles = {name: weights.roles[first] for name, _, (first, *_) in made if first in weights.roles}
    return replace(rest, tensors=rest.tensors | {x.name: x.tensor for x in made}, roles=rest.roles | roles)


def _remade(
    sources: Mapping[str, Entry], targets: Mapping[str, Entry], only_finer: bool = False
) -> Iterator[_Made]:
    ours, theirs = _groups(sources, targets), _groups(targets, sources)
    for key in filter(ours.__contains__, theirs):
        if only_finer and len(theirs[key]) <= len(ours[key]):
            continue
        wanted = {name: targets[name].shape for name in theirs[key]}
        with suppress(_Unlike):  # then the names stay unmatched, and are reported so
            yield from _cut({name: sources[name] for name in ours[key]}, wanted)


def _groups(tensors: Mapping[str, Entry], other: Mapping[str, Entry]) -> dict[object, list[str]]:
    """The unmatched names that make a whole together, in their order."""
    groups: dict[tuple[str, tuple[str, ...], str], list[_Member]] = defaultdict(list)
    for name in tensors:
        if name not in other and tensors[name].size and (match := _NAME.fullmatch(name)):
            layer, expert = _MIXTURE.sub("mlp.", match["layer"]), _EXPERT.search(match["layer"])
            family, part = _WORDS.get(match["word"], ((match["word"],), 0))
            if match["word"] in _WORDS or "experts." in layer or "mlp." in layer:
                key = _EXPERT.sub("", layer), family, match["kind"] or "weight"
                groups[key].append(_Member(int(expert[1]) if expert else -1, part, name))
    return {key: [x.name for x in sorted(found)] for key, found in groups.items() if _is_whole(found, key[1])}


def _is_whole(members: list[_Member], family: tuple[str, ...]) -> bool:
    experts = [-1] if members[0].expert < 0 else range(len({each.expert for each in members}))
    parts = range(1, len(family)) if members[0].part else [0]
    return sorted(each[:2] for each in members) == list(product(experts, parts))


class _Unlike(Exception):
    """The names fit, and the shapes do not."""


def _cut(parts: Entries, wanted: dict[str, Shape]) -> list[_Made]:
    if [part.shape for part in parts.values()] == list(wanted.values()):
        return [_Made(name, parts[origin], (origin,)) for name, origin in zip(wanted, parts, strict=True)]
    lazy = [part for part in parts.values() if isinstance(part, LazyTensor)]
    if len(lazy) < len(parts):
        raise InputError(
            f"{next(iter(parts))!r} is a digest, which cannot be fused or split like the other side"
        )
    if len(parts) == len(wanted) or len({part.dtype for part in lazy}) > 1:
        raise _Unlike
    # Some libraries stack their experts as [expert, in, out].
    shapes = [*(part.shape for part in lazy), *wanted.values()]
    widths = {shape[1] for shape in shapes if len(shape) == 2 and min(map(len, shapes)) > 1}
    if len(widths) > 1:
        raise _Unlike

    def order(shape: Shape) -> tuple[int, ...]:
        is_turned = len(shape) == 3 and widths and shape[2] not in widths
        return (0, 2, 1) if is_turned else tuple(range(len(shape)))

    whole = views.join([views.reshape(views.transpose(x, order(x.shape)), (x.size,)) for x in lazy], 0)
    edges, names = list(accumulate((part.size for part in lazy), initial=0)), list(parts)
    made, start = [], 0
    for name, shape in wanted.items():
        run = views.run_of(whole, start, tuple(shape[axis] for axis in order(shape)))
        origins = tuple(names[bisect_right(edges, start) - 1 : bisect_left(edges, start + run.size)])
        shard = parts[origins[0]].shard if origins else ""
        made.append(_Made(name, replace(views.transpose(run, order(shape)), shard=shard), origins))
        start += run.size
    if start != whole.size:
        raise _Unlike
    return made
