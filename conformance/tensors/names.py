"""Lines up the names of two sets of weights: wrappers come off, and tied names are filled in."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any

from conformance.errors import InputError
from conformance.results.text import some
from conformance.tensors.digests import Entries, Entry, identical, is_quantised

ABSOLUTE_PATH = re.compile(r"(?<![^.])(/|[A-Za-z]:[\\/]).*", re.DOTALL)  # an absolute one, as a key
# DataParallel and DDP, torch.compile, FSDP, activation checkpointing.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)\."
)
# A safetensors file does not say what was tied. These are the names that language models tie.
_USUALLY_TIED = re.compile(
    r"(^|[._])(lm_head|output|decoder|wte|shared|embed_tokens|embeddings?)\.(weight|embedding)$"
)
_PIECE = 12  # characters; enough to span a layer's number and an expert's


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def plain_names(names: Collection[str]) -> dict[str, str]:
    """Each name without its wrappers, unless that would give two tensors one name."""
    plain = {name: unwrapped(name) for name in names}
    uses = Counter(plain.values())
    return {name: short if uses[short] == 1 else name for name, short in plain.items()}


def dotted(*keys: str) -> str:
    return ".".join(filter(None, keys))


def without_wrappers(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(named)
    return {plain: found[name] for name, plain in plain_names(found).items()}


def wildcard(pattern: str) -> re.Pattern[str]:
    """`*` captures any text, dots included. Nothing else is special."""
    return re.compile("(.*)".join(map(re.escape, unwrapped(pattern).split("*"))), re.DOTALL)


class Wildcards:
    """Many patterns, of which a name meets only those whose rarest piece of text it has."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._compiled = cache(wildcard)
        pieces = {each: _pieces(unwrapped(each)) for each in patterns}
        uses = Counter(piece for found in pieces.values() for piece in found)
        self._by_piece = defaultdict(list)
        for pattern, found in pieces.items():
            self._by_piece[min(found, key=lambda piece: (uses[piece], -len(piece)))].append(pattern)
        self._lengths = {len(piece) for piece in self._by_piece}

    def matches(self, name: str) -> Iterator[tuple[str, re.Match[str]]]:
        text = f"\0{name}\0"
        held = {text[start : start + length] for length in self._lengths for start in range(len(text))}
        for piece in held & self._by_piece.keys():
            for pattern in self._by_piece[piece]:
                if match := self._compiled(pattern).fullmatch(name):
                    yield pattern, match


def _pieces(pattern: str) -> set[str]:
    """A mark stands for the start and the end of a name."""
    literals = f"\0{pattern}\0".split("*")
    return {x[start : start + _PIECE] for x in literals for start in range(max(len(x) - _PIECE, 0) + 1)}


def with_tied(names: Iterable[str], tensors: Mapping[str, Entry]) -> set[str]:
    """These names, and the other names of the same tensors."""
    chosen = set(names)
    storages = {tensors[name].storage for name in chosen & tensors.keys()} - {None}
    return chosen | {name for name, tensor in tensors.items() if tensor.storage in storages}


def is_stated_untied(name: str, ties_head: bool | None) -> bool:
    """Then its library would not fill it in."""
    return ties_head is False and name.endswith("lm_head.weight")


def fill_ties(
    tensors: Mapping[str, Entry], other: Mapping[str, Entry], ties_head: bool | None = None
) -> Entries:
    """Adds each name that only `other` has, if it is a second name there for a tensor that both have.

    `ties_head` is what the config beside `tensors` says. Without one, a tie is guessed only where
    `other` cannot record it.
    """
    common = [name for name in other if name in tensors]
    by_storage: dict[Hashable, str] = {other[name].storage: name for name in common}
    by_storage.pop(None, None)
    filled = dict(tensors)
    for name, tensor in other.items():
        if name in tensors or is_stated_untied(name, ties_head):
            continue
        twin = by_storage.get(tensor.storage)
        if twin is None and (ties_head or tensor.storage is None) and _USUALLY_TIED.search(name):
            candidates = filter(_USUALLY_TIED.search, common)
            is_apart = ties_head and is_quantised(tensor)  # quantising a head unties it
            twin = next((x for x in candidates if is_apart or identical(tensor, other[x])), None)
        if twin is not None:
            filled[name] = tensors[twin]
    return filled


def require_common(hints: Iterable[str] = (), /, **sides: Collection[str]) -> None:
    (first, first_names), (second, second_names) = sides.items()
    if set(first_names).isdisjoint(second_names):
        raise InputError(
            f"no tensor name in common: {first} has {some(map(repr, first_names)) or 'none'}; "
            f"{second} has {some(map(repr, second_names)) or 'none'}"
            + "".join(f"; {hint}" for hint in islice(hints, 1))
        )


def share_memory(first: Mapping[str, Entry], second: Mapping[str, Entry]) -> bool:
    """Whether one is only a view of the other, as `state_dict()` is of its module."""
    pairs = [(first[name], second[name]) for name in first if name in second and first[name].size]
    return bool(pairs) and all(
        one.storage is not None and one.storage == other.storage for one, other in pairs
    )
