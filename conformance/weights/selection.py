"""`select=`: the part of a source that the user wants checked."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from conformance.errors import InputError
from conformance.weights.contents import Weights
from conformance.weights.names import unwrapped

Select = str | Iterable[str]


def patterns_of(select: Select) -> tuple[str, ...]:
    patterns = tuple(select) if isinstance(select, Iterable) and not isinstance(select, str) else (select,)
    if not all(isinstance(each, str) and each for each in patterns):
        raise InputError(f"select: expected a key or a glob, or a list of them, not {select!r}")
    return patterns


def matching(pattern: str, weights: Weights) -> dict[str, str]:
    """The names that a key or a glob takes, each with what is left of it once the key is off."""
    pattern = unwrapped(pattern)
    return {
        name: name.removeprefix(f"{pattern}.")
        for name in weights.tensors
        if name == pattern or name.startswith(f"{pattern}.") or fnmatchcase(name, pattern)
    }


def selected(weights: Weights, patterns: tuple[str, ...]) -> Weights:
    """A source that has none of it stays whole: it may be the very part that the other one holds."""
    names = {name: short for each in patterns for name, short in matching(each, weights).items()}
    if not names:
        return weights
    names = names if len(patterns) == 1 else {name: name for name in names}
    return Weights(
        {new: weights.tensors[name] for name, new in names.items()},
        {new: weights.roles[name] for name, new in names.items() if name in weights.roles},
        weights.notes,
    )
