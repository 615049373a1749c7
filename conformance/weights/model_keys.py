"""Lines up one source with another that holds the same model under another key, or with other things."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import replace

from conformance.errors import InputError
from conformance.results.text import some
from conformance.weights.reading.checkpoints import MODEL_KEYS
from conformance.weights.reading.weights import Part, Weights


def lined_up(weights: Weights, names: Set[str], *, is_complete: bool) -> Weights:
    """Puts keys on or takes them off to meet `names`, and leaves out what the other source need not have.

    That is what is optional and, if the other source is one of this one's models, all the others.
    """
    # Without a main model, the file that did not open may be the one that is meant.
    if weights.unread and (is_complete or all(weights.part(name).prefix for name in weights.tensors)):
        raise InputError(f"{next(iter(weights.unread.values()))}; use select, or name the file to check")
    weights = _respelt(weights, names)
    if names.isdisjoint(weights.tensors) and not is_complete:
        weights = _respelt(_subdivided(weights), names)
    groups = _groups(weights)
    met = {part for part, members in groups.items() if not names.isdisjoint(members)}
    is_one_model = not is_complete and any(not part.prefix for part in met)
    spare = [
        part for part in groups if met and part not in met and part.key and (part.optional or is_one_model)
    ]
    weights = weights.without(name for part in spare for name in groups[part])
    return weights.noting("left out, as the other side has nothing of it", (part.key for part in spare))


def _groups(weights: Weights) -> dict[Part, list[str]]:
    groups = defaultdict(list)
    for name in weights.tensors:
        groups[weights.part(name)].append(name)
    return groups


def _respelt(weights: Weights, names: Set[str]) -> Weights:
    """Gives each part the spelling, with its key or without, in which it meets more names."""
    while True:
        gains = {}
        for part, members in _groups(weights).items():
            other = _other_spelling(part, members)
            is_free = all(
                new == name or new not in weights.tensors or new in other for name, new in other.items()
            )
            if is_free and (found := sum((new in names) - (old in names) for old, new in other.items())) > 0:
                gains[part] = found, other
        if not gains:
            return weights
        part = _best(gains)
        other = gains[part][1]
        parts = dict.fromkeys(other, part._replace(prefix="" if part.prefix else f"{part.key}."))
        weights = replace(weights, parts=weights.parts | parts)
        weights = weights.renamed({name: other.get(name, name) for name in weights.tensors})


def _other_spelling(part: Part, members: list[str]) -> dict[str, str]:
    if part.prefix or not part.key:
        return {name: name.removeprefix(part.prefix) for name in members}
    return {name: f"{part.key}.{name}" for name in members}


def _best(gains: dict[Part, tuple[int, dict[str, str]]]) -> Part:
    def rank(part: Part) -> tuple[int, bool, bool]:
        return gains[part][0], not part.optional, part.key.rpartition(".")[2] in MODEL_KEYS

    best = max(gains, key=rank)
    wanted = set(gains[best][1].values())
    rivals = [
        part.key for part in gains if rank(part) == rank(best) and wanted & set(gains[part][1].values())
    ]
    if len(rivals) > 1:
        raise InputError(f"{some(rivals)} all fit the other side; choose one with select")
    return best


def _subdivided(weights: Weights) -> Weights:
    """Lightning keeps a wrapper's state, in which the model is one attribute."""
    parts = {
        name: Part(name.partition(".")[0], name.partition(".")[0] + ".")
        for name, part in weights.parts.items()
        if part.key and not part.prefix
    }
    return replace(weights, parts=weights.parts | parts)
