"""Reads a batch: its micro-batches, its rows, and which of its arrays are tokens, labels and masks."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from conformance.frameworks import objects
from conformance.frameworks.batches import leaves_of
from conformance.frameworks.trial import Path
from conformance.tensors.arrays import is_array, to_tensor
from conformance.tensors.tensor import Array

Arrays = dict[Path, Array]

IGNORED = -100
_LABELS = re.compile(r"label|target|^y$", re.IGNORECASE)


def micro_batches(batch: Any, passes: int) -> list[Arrays]:
    """One, unless the batch is a list of like containers with a backward pass for each."""
    arrays = {}
    for path, leaf in leaves_of(batch).items():
        if is_array(leaf) and getattr(leaf, "ndim", 0) > 0:
            arrays[path] = to_tensor("the batch", leaf).load()
        elif isinstance(leaf, list | tuple) and leaf:
            arrays[path] = np.array(leaf, dtype=object)
    if isinstance(batch, list | tuple) and all(map(_is_container, batch)):
        parts = [{path: x for path, x in arrays.items() if path[0] == at} for at in range(len(batch))]
        is_alike = len({tuple(path[1:] for path in part) for part in parts}) == 1
        if is_alike and (len(batch) == passes or isinstance(batch[0], Mapping)):
            return parts
    return [arrays]


def _is_container(node: object) -> bool:
    return not (is_array(node) or objects.is_plain(node))


def name_of(path: Path) -> str:
    return str(path[-1]) if path else "the batch"


def row_count(part: Arrays) -> int:
    sizes = [len(array) for array in part.values()]
    return max(sizes, key=sizes.count, default=0)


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


def padding_of(part: Arrays) -> Array | None:
    """Where rows are padded at their ends: by a mask, or by a run of a token that is nowhere else."""
    for path, array in part.items():
        is_mask = array.ndim == 2 and array.dtype != object and bool(np.isin(array, (0, 1)).all())
        is_named = "mask" in name_of(path) or (not name_of(path).isidentifier() and path != inputs_of(part))
        if is_mask and is_named and not re.search("loss|label|token|decoder|completion", name_of(path)):
            padded = array != array[0, 0]
            if padded.any() and _is_at_ends(padded):
                return np.asarray(padded)
    tokens = sequences(part).get(inputs_of(part))
    for pad in np.unique(tokens[:, -1]) if tokens is not None else ():
        if (padded := tokens == pad)[:, -2].any() and _is_at_ends(padded):
            return np.asarray(padded)
    return None


def _is_at_ends(padded: Array) -> bool:
    return bool((padded[:, 1:] >= padded[:, :-1]).all() and not padded[:, 0].any())
