"""Strategies that give each rank its own rows: DDP, ZeRO and FSDP."""

import inspect
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from conformance.spec import Case, features

from .evidence import Evidence, sharded
from .execution import Execution
from .group import mesh
from .model import Network

# Each rank keeps its own running statistics, rather than taking rank 0's before every pass.
_OWN_BUFFERS: dict[str, Any] = (
    {"forward_sync_buffers": False}
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    else {"broadcast_buffers": False}
)


def ddp(network: Network, case: Case) -> Execution:
    unused = "unused" in features(case)
    model = DistributedDataParallel(network, find_unused_parameters=unused, **_OWN_BUFFERS)
    return Execution(
        model,
        shard=(dist.get_rank(), dist.get_world_size()),
        around_pass=lambda last: nullcontext() if last else model.no_sync(),
        signs={"backward": ("c10d::allreduce_",)},
    )


def ddp_sync_bn(network: Network, case: Case) -> Execution:
    nn.SyncBatchNorm.convert_sync_batchnorm(network)  # type: ignore[no-untyped-call]
    execution = ddp(network, case)
    return replace(execution, coupled=True, signs={"forward": ("SyncBatchNorm",), **execution.signs})


class _Zero(ZeroRedundancyOptimizer):
    """Gives every rank the whole state dict. torch's own gives it to one, which has to ask first."""

    def state_dict(self) -> dict[str, Any]:
        for rank in range(self.world_size):
            self.consolidate_state_dict(to=rank)
            if rank == self.rank:
                whole = super().state_dict()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # ZeRO starts its copies to the CPU, and does not wait for them
        return whole


def zero(network: Network, case: Case) -> Execution:
    def partitioned(optimizer: torch.optim.Optimizer) -> Evidence:
        assert isinstance(optimizer, _Zero)
        own, total = (sum(len(g["params"]) for g in o.param_groups) for o in (optimizer.optim, optimizer))
        return Evidence(own < total, f"this rank updates {own} of {total} parameters")

    execution = ddp(network, case)
    return replace(
        execution,
        wrap_optimizer=lambda kind: partial(_Zero, optimizer_class=kind),
        signs={**execution.signs, "update": ("c10d::broadcast_",)},
        inspect=partitioned,
    )


def fsdp(network: Network, case: Case) -> Execution:
    if "linear.tied_to" not in features(case):  # tied weights have to be gathered together
        for layer in network.layers:
            if layer.state_dict():
                fully_shard(layer, mesh=mesh(network.device.type, "data"))
    return fully_sharded(network, mesh(network.device.type, "data"))


def fully_sharded(model: nn.Module, ranks: DeviceMesh) -> Execution:
    fully_shard(model, mesh=ranks)
    return Execution(
        model,
        shard=(ranks.get_local_rank(), ranks.size()),
        signs={"forward": ("c10d::*allgather*",), "backward": ("c10d::*reduce_scatter*",)},
        inspect=lambda _: sharded(model, "data"),
    )
