"""Reads a batch: its micro-batches, its rows, and which of its arrays are tokens, labels and masks."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from conformance.frameworks import objects
from conformance.frameworks.batches import leaves_of
from conformance.frameworks.trial import Path
from conformance.steps.verifying.bench import Bench
from conformance.tensors.arrays import is_array, to_tensor
from conformance.tensors.tensor import Array

Arrays = dict[Path, Array]

IGNORED = -100
_LEAST_PADDING = 4  # positions; fewer equal tokens at the ends of rows may be chance
_OTHER_MASKS = re.compile("loss|label|token|completion|response|action")
_LABELS = re.compile(r"label|target|^y$", re.IGNORECASE)


def micro_batches(bench: Bench, number: int = 0) -> list[Arrays]:
    """One, unless the batch is a list of like containers with a backward pass for each."""
    batch, arrays = bench.runner.loop.batches[number], {}
    for path, leaf in leaves_of(batch).items():
        if is_array(leaf) and getattr(leaf, "ndim", 0) > 0:
            arrays[path] = to_tensor("the batch", leaf).load()
        elif isinstance(leaf, list | tuple) and leaf:
            arrays[path] = np.array(leaf, dtype=object)
    if isinstance(batch, list | tuple) and all(map(_is_container, batch)):
        parts = [{path: x for path, x in arrays.items() if path[0] == at} for at in range(len(batch))]
        is_alike = len({tuple(path[1:] for path in part) for part in parts}) == 1
        if is_alike and (len(batch) == bench.eager.passes or isinstance(batch[0], Mapping)):
            return list(filter(None, parts))
    return [arrays] if arrays else []


def _is_container(node: object) -> bool:
    return not (is_array(node) or objects.is_plain(node))


def name_of(path: Path) -> str:
    return str(path[-1]) if path else "the batch"


def row_count(part: Arrays) -> int:
    sizes = [len(array) for array in part.values()]
    return max(sizes, key=sizes.count, default=0)


def is_split(bench: Bench, parts: list[Arrays]) -> bool:
    """The model takes the batch's rows in several pieces, and each row once."""
    if len(parts) > 1:
        return True
    taps = bench.still().outcome.taps
    first = [tap for tap in taps if tap.module == taps[0].module]
    return len(first) > 1 and sum(len(tap.output) for tap in first) == sum(map(row_count, parts))


def is_label(path: Path) -> bool:
    return bool(_LABELS.search(name_of(path)))


def sequences(part: Arrays) -> Arrays:
    """Whole numbers by row and position."""
    return {path: x for path, x in part.items() if x.ndim == 2 and x.dtype.kind in "iu" and x.shape[1] > 1}


def inputs_of(part: Arrays) -> Path:
    """What the model reads, as far as names and order tell."""
    named = (
        path for path in part if re.match(r"input_(ids|features|values)|pixel_values|x$|image", name_of(path))
    )
    unnamed = (path for path, x in part.items() if x.dtype != object and not is_label(path))
    return next(named, None) or next(unnamed, next(iter(part)))


def is_time_first(part: Arrays) -> bool:
    """Some array holds the next token of another, along the first axis."""
    whole = [x for x in part.values() if x.dtype.kind in "iu"]
    pairs = [(x, y.reshape(x.shape)) for x in sequences(part).values() for y in whole if y.size == x.size]
    return any(len(np.unique(x[1:])) > 2 and np.array_equal(x[1:], y[:-1]) for x, y in pairs)


def is_mask(path: Path, array: Array) -> bool:
    is_named = "mask" in name_of(path) or not name_of(path).isidentifier()
    return is_named and array.ndim == 2 and array.dtype != object and bool(np.isin(array, (0, 1)).all())


def paddings_of(part: Arrays) -> Arrays:
    """Where rows are padded at their ends, by the array that tells: a mask, or else lengths or a filler."""
    inputs = part[inputs_of(part)]
    masks = {path: x for path, x in part.items() if x is not inputs and is_mask(path, x)}
    if masks := {path: x for path, x in masks.items() if not _OTHER_MASKS.search(name_of(path))}:
        found = {path: mask != mask[0, 0] for path, mask in masks.items()}
        return {path: padded for path, padded in found.items() if padded.any() and _is_at_ends(padded)}
    if inputs.ndim < 2 or is_time_first(part):
        return {}
    found = {path: padded for path in part for padded in _guesses(part, path)}
    return found if any(each.shape == inputs.shape[:2] for each in found.values()) else {}


def _guesses(part: Arrays, path: Path) -> Iterator[Array]:
    """From an array that may hold the rows' lengths, or that may end in a run of one token."""
    array, filled = part[path], part[inputs_of(part)]
    if array.dtype.kind in "iu" and array.shape == filled.shape[:1]:
        guesses = [np.arange(filled.shape[1]) >= array[:, None]]
    elif path in sequences(part) and (array[:, 1:] < array[:, :-1]).any():  # and so counts no documents
        guesses, filled = [array == token for token in np.unique(array[:, -1])], array
    else:
        return
    for padded in guesses:
        if padded.sum() >= _LEAST_PADDING and _is_at_ends(padded) and len(np.unique(filled[padded])) == 1:
            yield padded


def padding_of(part: Arrays, shape: tuple[int, ...]) -> Array:
    """What is padding in any array of this shape."""
    found = (each for each in paddings_of(part).values() if each.shape == shape)
    return np.asarray(np.any([np.zeros(shape, bool), *found], 0))


def _is_at_ends(padded: Array) -> bool:
    return bool((padded[:, 1:] >= padded[:, :-1]).all() and not padded[:, 0].any())
