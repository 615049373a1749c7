"""`select=`: the part of a source that the user wants checked."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from conformance.errors import InputError, unknown
from conformance.results.text import some
from conformance.tensors.names import unwrapped
from conformance.weights.early_snapshots import unrecorded
from conformance.weights.reading.checkpoints import MODEL_KEYS
from conformance.weights.reading.weights import Part, Weights

Select = str | Iterable[str] | None
ACROSS_KEYS = (
    "a side that lacks the selected key keeps its own; "
    "to compare across keys, pass snapshot(source, select=...)"
)


def globs_of(argument: str, given: Select) -> tuple[str, ...]:
    if given is None:
        return ()
    globs = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for each in globs:
        if not (isinstance(each, str) and each):
            found = repr(each) if isinstance(each, str | int | float) else f"a {type(each).__name__}"
            raise InputError(f"{argument}: expected a key or a glob, or a list of them, not {found}")
    return globs


def patterns_of(select: Select) -> tuple[str, ...]:
    return tuple(map(unwrapped, globs_of("select", select)))


def ways_out(failed: Iterable[str], remedy: str, *sides: Weights) -> list[str]:
    """A hint, if what failed lies beside the model and nothing but its structure says that it is a weight."""
    unmarked = [name for name in failed if all(side.roles.get(name, "buffer") == "buffer" for side in sides)]
    parts = [side.part(name) for side in sides if side.is_complete for name in unmarked]
    keys = dict.fromkeys(part.key for part in parts if part.prefix and part.key not in MODEL_KEYS)
    return [f"if {some(keys)} is no weight, {remedy}"] if keys else []


def select_in_all(sources: Sequence[Weights], patterns: Sequence[str]) -> list[Weights]:
    """Each pattern has to take something from one of them."""
    for pattern in patterns:
        if not any(_matching(pattern, weights) for weights in sources):
            if causes := [each.unread[pattern] for each in sources if pattern in each.unread]:
                raise InputError(causes[0])
            keys = {each.part(name).key or name for each in sources for name in each.tensors}
            raise unknown("key to select", pattern, keys)
        if any(unrecorded(weights, [pattern]) for weights in sources):
            raise InputError(f"select: the snapshot left out {pattern!r}; take it again")
    chosen = [selected(weights, patterns) for weights in sources]
    return [selected(each, patterns, like) for each, like in zip(sources, reversed(chosen), strict=True)]


def selected(weights: Weights, patterns: Sequence[str], like: Weights | None = None) -> Weights:
    """A source stays whole if it has none of it, or if it is itself what was selected in `like`."""
    parts = {name: part for pattern in patterns for name, part in _matching(pattern, weights).items()}
    if not patterns:
        return weights
    if not parts:  # its keys stay on, or its actor would stand in for the critic that was selected
        return replace(weights, parts={}).renamed({name: weights.keyed(name) for name in weights.tensors})
    keys = {part.key for part in weights.parts.values()}
    chosen = replace(weights, parts=parts, unread={}, is_complete=True).renamed(
        {name: name for name in parts}
    )
    (part, *others) = set(parts.values())
    if not others and part.key in keys and set(patterns) == {part.key}:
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
        spellings = (name, weights.keyed(name))
        if is_key:
            if part.key == pattern:
                found[name] = part
        elif under := [each for each in spellings if each.startswith(f"{pattern}.")]:
            prefix = name.removesuffix(under[0].removeprefix(f"{pattern}."))
            found[name] = part if len(part.prefix) > len(prefix) else Part(pattern, prefix)
        elif any(each == pattern or fnmatchcase(each, pattern) for each in spellings):
            found[name] = part
    return found
