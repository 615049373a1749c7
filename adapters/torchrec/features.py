"""A batch's padded bags, as TorchRec's jagged tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from conformance.spec import Array, Arrays, Table

from ..torch.evidence import Evidence


class _Bags(NamedTuple):
    """One table's bags, a row each."""

    lengths: Array
    ids: Array
    weights: Array  # zeros if the table has none

    def used(self, padded: Array) -> Array:
        values: Array = padded[np.arange(padded.shape[1]) < self.lengths[:, None]]
        return values


def jagged(tables: Sequence[Table], arrays: Arrays) -> KeyedJaggedTensor:
    """Where examples share bags, each is sent once, so every feature has a batch size of its own."""
    keys = [table.name for table in tables]
    features = [_bags(key, arrays) for key in keys]
    variable_batch: dict[str, object] = {}
    if any(table.distinct_bags for table in tables):
        features, inverses = map(list, zip(*map(_distinct, features), strict=True))
        variable_batch = {
            "stride_per_key_per_rank": [[len(bags.lengths)] for bags in features],
            "inverse_indices": (keys, torch.tensor(np.stack(inverses))),
        }
    weighted = any(table.pooling == "weighted" for table in tables)
    return KeyedJaggedTensor(
        keys,
        values=_joined([bags.used(bags.ids) for bags in features]),
        weights=_joined([bags.used(bags.weights) for bags in features]).float() if weighted else None,
        lengths=_joined([bags.lengths for bags in features]),
        **variable_batch,
    )


def batch_sizes(features: KeyedJaggedTensor) -> Evidence:
    if not features.variable_stride_per_key():
        return Evidence(True, "")
    sizes = zip(features.keys(), features.stride_per_key(), strict=True)
    return Evidence(True, f"batch sizes per feature: {', '.join(f'{key} {size}' for key, size in sizes)}")


def _bags(table: str, arrays: Arrays) -> _Bags:
    ids = arrays[f"{table}.ids"]
    return _Bags(arrays[f"{table}.lengths"], ids, arrays.get(f"{table}.weights", np.zeros_like(ids)))


def _distinct(bags: _Bags) -> tuple[_Bags, Array]:
    """Each different bag once, and which of those every example has."""
    _, first, inverse = np.unique(np.column_stack(bags), axis=0, return_index=True, return_inverse=True)
    return _Bags(*(column[first] for column in bags)), inverse.ravel()


def _joined(arrays: Sequence[Array]) -> torch.Tensor:
    return torch.tensor(np.concatenate(arrays))
