"""The state of a sharded table, which lives in FBGEMM's kernel, under its canonical names and layout."""

import numpy as np
import torch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import Shard

from conformance.spec import Array, Arrays, Case, Shape, State, Table

from ..torch.device import to_numpy
from ..torch.group import gather
from .model import of_table

Shards = list[Shard]  # this rank's part of one tensor, which may be nothing


class ShardedTable:
    def __init__(self, table: Table, case: Case, model: DistributedModelParallel) -> None:
        self.spec, self.name = table, f"{table.name}.weight"
        self.shards: Shards = of_table(table, model.state_dict().items()).local_shards()
        # A rank's optimizer knows only the tables that the rank has a shard of.
        slots = of_table(table, model.fused_optimizer.state_dict()["state"].items()) or {}
        self._sums: Shards = [shard for slot in slots.values() for shard in slot.local_shards()]
        self._sum = case.slots()[self.name].get("sum")

    def load(self, state: State) -> None:
        _fill(self.shards, state.params[self.name])
        if slots := state.slots.get(self.name):
            _fill(self._sums, slots["sum"].T.ravel())  # TorchRec lists one column shard after the other

    def weight(self) -> Array:
        return _assembled(self.shards, (self.spec.rows, self.spec.width))

    def slots(self) -> Arrays:
        if not (self._sum and self._sum.shape):
            return {}
        rows, column_shards = self._sum.shape
        return {"sum": _assembled(self._sums, (column_shards * rows,)).reshape(column_shards, rows).T}


def _fill(shards: Shards, whole: Array) -> None:
    for shard in shards:
        shard.tensor.detach().copy_(torch.tensor(whole[_region(shard)]))


def _assembled(shards: Shards, shape: Shape) -> Array:
    """Every rank must make the same call. What no shard covers is NaN."""
    own = [(_region(shard), to_numpy(shard.tensor)) for shard in shards]
    parts = [part for of_rank in gather(own) for part in of_rank]
    whole = np.full(shape, np.nan, parts[0][1].dtype)
    for region, values in parts:
        whole[region] = values
    return whole


def _region(shard: Shard) -> tuple[slice, ...]:
    starts, sizes = shard.metadata.shard_offsets, shard.metadata.shard_sizes
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
