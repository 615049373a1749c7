"""Spreads the tables over the ranks, and checks that they really lie as the mode says."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan

from conformance.spec import Table

from ..torch.evidence import Evidence
from ..torch.group import gather
from .model import Recommender, config_name
from .tables import Shards

# (the table's number, the number of ranks) -> where its shards go
_PLACEMENTS: dict[str, Callable[[int, int], Any]] = {
    "table_wise": lambda number, ranks: table_wise(rank=number % ranks),
    "row_wise": lambda number, ranks: row_wise(),
    "column_wise": lambda number, ranks: column_wise(ranks=list(range(ranks))),
}
_SPLIT_AXES = {"table_wise": set(), "row_wise": {0}, "column_wise": {1}}


def distribute(model: Recommender, sharding: str) -> DistributedModelParallel:
    """Shards the tables in place, and puts DDP around the rest."""
    ranks, numbers = dist.get_world_size(), count()
    plans = {
        f"sparse.{kind}": construct_module_sharding_plan(
            model.sparse[kind],
            {config_name(table): _PLACEMENTS[sharding](next(numbers), ranks) for table in tables},
            local_size=ranks,
            device_type="cpu",
        )
        for kind, tables in model.tables.items()
    }
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=ShardingPlan(plans))


def placement(table: Table, shards: Shards, sharding: str) -> Evidence:
    """From the memory that each rank holds, not from the plan. Every rank must make the same call."""
    own = [tuple(shard.tensor.shape) for shard in shards]
    held = [(rank, shape) for rank, shapes in enumerate(gather(own)) for shape in shapes]
    whole = table.rows, table.width
    axes = {axis for _, shape in held for axis in (0, 1) if shape[axis] < whole[axis]}
    holders = len({rank for rank, _ in held})
    holds = axes == _SPLIT_AXES[sharding] and holders == (dist.get_world_size() if axes else 1)
    found = " and ".join(f"{rows}×{columns} on rank {rank}" for rank, (rows, columns) in held)
    return Evidence(holds, f"{table.name} lies as {found}" + ("" if holds else f", which is not {sharding}"))
