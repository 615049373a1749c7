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

from conformance.adapter import Unsupported
from conformance.spec import Case, features

from .evidence import Evidence, sharded
from .execution import Execution
from .group import mesh
from .model import Network, called_layers
from .no_work import require_gradients, require_update

# With this each rank keeps its own running statistics. By default it takes rank 0's before every step.
_OWN_BUFFERS: dict[str, Any] = (
    {"forward_sync_buffers": False}
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    else {"broadcast_buffers": False}
)


def ddp(network: Network, case: Case, **options: Any) -> Execution:
    require_gradients(case)
    unused = "unused" in features(case)
    model = DistributedDataParallel(network, find_unused_parameters=unused, **options)
    return Execution(
        model,
        shard=(dist.get_rank(), dist.get_world_size()),
        around_pass=lambda last: nullcontext() if last else model.no_sync(),
        signs={"backward": ("c10d::allreduce_",)},
    )


def _require_statistics(network: Network) -> None:
    norms = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
    if not any(isinstance(layer, norms) and layer.training for layer in called_layers(network)):
        raise Unsupported("no BatchNorm takes statistics, which is all that this mode is about")


def ddp_own_buffers(network: Network, case: Case) -> Execution:
    _require_statistics(network)
    return ddp(network, case, **_OWN_BUFFERS)


def ddp_sync_bn(network: Network, case: Case) -> Execution:
    _require_statistics(network)
    nn.SyncBatchNorm.convert_sync_batchnorm(network)  # type: ignore[no-untyped-call]
    execution = ddp(network, case)
    return replace(execution, coupled=True, signs={"forward": ("SyncBatchNorm",), **execution.signs})


def zero(network: Network, case: Case) -> Execution:
    def partitioned(optimizer: torch.optim.Optimizer) -> Evidence:
        assert isinstance(optimizer, ZeroRedundancyOptimizer)
        own, total = (sum(len(g["params"]) for g in o.param_groups) for o in (optimizer.optim, optimizer))
        return Evidence(own < total, f"this rank updates {own} of {total} parameters")

    if len(case.trainable()) == 1:
        raise Unsupported("ZeRO deals out whole parameters, and only one trains")
    require_update(case)
    execution = ddp(network, case)
    return replace(
        execution,
        wrap_optimizer=lambda kind: partial(ZeroRedundancyOptimizer, optimizer_class=kind),
        signs={**execution.signs, "update": ("c10d::broadcast_",)},
        inspect=partitioned,
    )


def fsdp(network: Network, case: Case) -> Execution:
    require_gradients(case)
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
