"""The state of a sharded table, which lives in FBGEMM's kernel, under its canonical names and layout."""

from torchrec.distributed import DistributedModelParallel

from conformance.spec import Array, Arrays, Case, State, Table

from .model import of_table
from .shards import Shards, assembled, fill


class ShardedTable:
    def __init__(self, table: Table, case: Case, model: DistributedModelParallel) -> None:
        self.spec, self.name = table, f"{table.name}.weight"
        self.shards: Shards = of_table(table, model.state_dict().items()).local_shards()
        # A rank's optimizer knows only the tables that the rank has a shard of.
        slots = of_table(table, model.fused_optimizer.state_dict()["state"].items()) or {}
        self._sums: Shards = [shard for slot in slots.values() for shard in slot.local_shards()]
        self._sum = case.slots()[self.name].get("sum")

    def load(self, state: State) -> None:
        fill(self.shards, state.params[self.name])
        if slots := state.slots.get(self.name):
            fill(self._sums, slots["sum"].T.ravel())  # TorchRec lists one column shard after the other

    def weight(self) -> Array:
        return assembled(self.shards, (self.spec.rows, self.spec.width))

    def slots(self) -> Arrays:
        if not (self._sum and self._sum.shape):
            return {}
        rows, column_shards = self._sum.shape
        return {"sum": assembled(self._sums, (column_shards * rows,)).reshape(column_shards, rows).T}
