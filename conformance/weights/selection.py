"""`select=`: the part of a source that the user wants checked."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from conformance.errors import InputError, unknown
from conformance.weights.contents import Part, Weights, dotted
from conformance.weights.names import unwrapped

Select = str | Iterable[str]


def patterns_of(select: Select) -> tuple[str, ...]:
    patterns = tuple(select) if isinstance(select, Iterable) and not isinstance(select, str) else (select,)
    if not all(isinstance(each, str) and each for each in patterns):
        raise InputError(f"select: expected a key or a glob, or a list of them, not {select!r}")
    return tuple(map(unwrapped, patterns))


def select_in_all(sources: Sequence[Weights], patterns: Sequence[str]) -> list[Weights]:
    """Each pattern has to take something from one of them."""
    for pattern in patterns:
        if not any(_matching(pattern, weights) for weights in sources):
            if causes := [each.unread[pattern] for each in sources if pattern in each.unread]:
                raise InputError(causes[0])
            keys = {each.part(name).key or name for each in sources for name in each.tensors}
            raise unknown("key to select", pattern, keys)
    chosen = [selected(weights, patterns) for weights in sources]
    return [selected(each, patterns, like) for each, like in zip(sources, reversed(chosen), strict=True)]


def selected(weights: Weights, patterns: Sequence[str], like: Weights | None = None) -> Weights:
    """A source stays whole if it has none of it, or if it is itself what was selected in `like`."""
    parts = {name: part for pattern in patterns for name, part in _matching(pattern, weights).items()}
    if not parts:
        return weights
    keys = {part.key for part in weights.parts.values()}
    chosen = replace(weights, parts=parts, unread={}, is_complete=True).renamed(
        {name: name for name in parts}
    )
    (part, *others) = set(parts.values())
    if not others and part.key in keys and part.key in patterns:
        bare = {name: name.removeprefix(part.prefix) for name in parts}
        return replace(chosen, parts=dict.fromkeys(parts, Part(part.key))).renamed(bare)
    if like and keys.isdisjoint(patterns) and len(like.tensors.keys() & weights.tensors.keys()) > len(parts):
        return weights
    return chosen


def _matching(pattern: str, weights: Weights) -> dict[str, Part]:
    """The names that a key or a glob takes, each with the part that it is in from now on."""
    is_key = any(part.key == pattern for part in weights.parts.values())
    found = {}
    for name in weights.tensors:
        part = weights.part(name)._replace(optional=False)
        spellings = (name, name if part.prefix else dotted(part.key, name))
        if is_key:
            if part.key == pattern:
                found[name] = part
        elif under := [each for each in spellings if each.startswith(f"{pattern}.")]:
            prefix = name.removesuffix(under[0].removeprefix(f"{pattern}."))
            found[name] = part if len(part.prefix) > len(prefix) else Part(pattern, prefix)
        elif any(each == pattern or fnmatchcase(each, pattern) for each in spellings):
            found[name] = part
    return found
