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

from .evidence import Evidence, Signs, combined, sharded
from .execution import Execution, Strategy
from .group import carrier, goes_through_host, mesh
from .model import Network, called_layers
from .no_work import require_gradients, require_update

# With this each rank keeps its own running statistics. By default it takes rank 0's before every step.
_OWN_BUFFERS: dict[str, Any] = (
    {"forward_sync_buffers": False}
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    else {"broadcast_buffers": False}
)


def naming_backend(strategy: Strategy) -> Strategy:
    """Any distributed strategy, with the backend of its group in its evidence."""

    def named(network: Network, case: Case) -> Execution:
        execution, ranks = strategy(network, case), dist.get_world_size()
        group = Evidence(True, f"{ranks} rank{'s' * (ranks > 1)} on {carrier(network.device)}")
        return replace(execution, inspect=lambda optimizer: combined([group, execution.inspect(optimizer)]))

    return named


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
    is_alone = dist.get_world_size() == 1

    def partitioned(optimizer: torch.optim.Optimizer) -> Evidence:
        assert isinstance(optimizer, ZeroRedundancyOptimizer)
        own, total = (sum(len(g["params"]) for g in o.param_groups) for o in (optimizer.optim, optimizer))
        return Evidence(own < total or is_alone, f"this rank updates {own} of {total} parameters")

    if len(case.trainable()) == 1 and not is_alone:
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
    if goes_through_host(network.device) and features(case) & {"muon", "adafactor"}:
        raise Unsupported(f"this optimizer gathers DTensors, which gloo cannot do on {network.device.type}")
    if features(case).isdisjoint(("linear.tied_to", "shared")):  # tied weights have to be gathered together
        for layer in network.layers:
            if layer.state_dict():
                fully_shard(layer, mesh=mesh(network.device.type, "data"))
    return fully_sharded(network, mesh(network.device.type, "data"))


def fully_sharded(model: nn.Module, ranks: DeviceMesh, **options: Any) -> Execution:
    fully_shard(model, mesh=ranks, **options)
    collectives: Signs = {"forward": ("c10d::*allgather*",), "backward": ("c10d::*reduce_scatter*",)}
    return Execution(
        model,
        shard=(ranks.get_local_rank(), ranks.size()),
        signs=collectives if ranks.size() > 1 else {},  # a lone rank skips them
        inspect=lambda _: sharded(model, "data"),
    )
