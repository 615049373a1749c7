"""Finds the factors of a low-rank product, such as LoRA's: while one is zero, the other has no gradient."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from conformance.tensors.digests import Digest, Entries, Entry
from conformance.tensors.values import is_zero

# In a small layer the rank may exceed the width, and then only the names tell.
_USUAL_FACTORS = ({"a", "b"}, {"down", "up"})


def zero_partners(still: Collection[str], moved: Collection[str], before: Entries) -> dict[str, str]:
    """For each still tensor that is a factor, the other factor, if that began as zero and has moved."""
    siblings = defaultdict(list)
    for name in moved if still else ():
        for rest, word in _one_word_out(name):
            siblings[rest].append((name, word))
    return {
        name: other
        for name in still
        for rest, word in _one_word_out(name)
        for other, other_word in siblings.get(rest, ())
        if _are_factors(before[name], before[other], {word, other_word} in _USUAL_FACTORS)
        and _is_zero(before[other])
    }


def _one_word_out(name: str) -> Iterator[tuple[tuple[str, ...], str]]:
    words = re.split(r"[._/]", name)
    for index, word in enumerate(words):
        yield (*words[:index], "*", *words[index + 1 :]), word.lower()


def _are_factors(first: Entry, second: Entry, named_so: bool) -> bool:
    if min(len(first.shape), len(second.shape)) < 2:
        return False
    ranks = [first.shape[axis] for axis in (0, 1) if first.shape[axis] == second.shape[1 - axis]]
    return any(named_so or rank**2 < min(first.size, second.size) for rank in ranks)


def _is_zero(entry: Entry) -> bool:
    return entry.all_zero if isinstance(entry, Digest) else is_zero(entry)
