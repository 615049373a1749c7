"""The first snapshots left out keys such as `ema` by their names, and kept some state that is no weight."""

from collections.abc import Iterable
from dataclasses import replace

from conformance.tensors.digests import Entries
from conformance.tensors.names import ABSOLUTE_PATH, unwrapped
from conformance.weights.reading.checkpoints import MODEL_KEYS
from conformance.weights.reading.weights import Weights

NOT_RECORDED = "the snapshot does not hold it"


def bridged(weights: Weights, other: Weights) -> Weights:
    """An early snapshot without what `other` leaves out, and with the tensors of `other` for its gaps.

    Those are no evidence, but a check still finds a NaN in them.
    """
    if not weights.is_early:
        return weights
    kept = weights.without(_under(other.left_out, weights.tensors) - other.tensors.keys())
    gaps = sorted(unrecorded(weights, other.tensors) - other.transient)
    return replace(kept, tensors=kept.tensors | {name: other.tensors[name] for name in gaps})


def unrecorded(weights: Weights, names: Iterable[str]) -> set[str]:
    return _under(weights.left_out, names) if weights.is_early else set()


def in_spelling_of(other: Weights, early: Weights) -> Entries:
    """It does not know its keys, so only `other` can put the model's on or take it off."""
    found = dict(early.tensors)
    for name, part in other.parts.items():
        spelling = name.removeprefix(part.prefix) if part.prefix else other.keyed(name)
        if part.key.rpartition(".")[2] in MODEL_KEYS and spelling in early.tensors:
            found.setdefault(name, early.tensors[spelling])
    return found


def _under(keys: Iterable[str], names: Iterable[str]) -> set[str]:
    """Either may have the key of a model before it."""

    def words(name: str) -> tuple[str, ...]:
        first, _, rest = name.partition(".")
        return (
            words(rest)
            if rest and first in MODEL_KEYS
            else tuple(ABSOLUTE_PATH.sub("<path>", name).split("."))
        )

    starts = {words(unwrapped(key)) for key in keys}
    lengths = set(map(len, starts))
    return {name for name in names if any(words(name)[:length] in starts for length in lengths)}
