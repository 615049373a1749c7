"""The strategy that gives each rank its own rows and its own experts, and sends tokens between them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from conformance.adapter import Unsupported
from conformance.spec import Case

from .data_parallel import fully_sharded
from .evidence import Evidence, Signs
from .execution import Execution
from .experts import Experts
from .group import mesh
from .model import Network, called_layers
from .no_work import require_gradients

_ALL_TO_ALL = ("*::all_to_all_single",)


def expert(network: Network, case: Case) -> Execution:
    """FSDP takes the other parameters, since clipping cannot mix DTensors with plain ones."""
    require_gradients(case)
    layers = list(dict.fromkeys(layer for layer in called_layers(network) if isinstance(layer, Experts)))
    if not layers:
        raise Unsupported("the model calls no experts, which this mode deals out")
    ranks = mesh(network.device.type, "data")
    if any(len(torch.arange(layer.spec.experts).chunk(ranks.size())) < ranks.size() for layer in layers):
        raise Unsupported(f"the experts are too few for each of {ranks.size()} ranks to have one")
    stacks = [stack for layer in layers for stack in (layer.gate_up, layer.down)]
    for stack in stacks:
        stack.weight = _dealt_out(stack.weight, ranks)
    arrivals: list[Tensor] = []  # for each pass of this step, by sender and by this rank's expert
    for layer in layers:
        layer.through_experts = partial(_exchanged, layer.through_experts, ranks, arrivals)  # type: ignore[method-assign]

    def traffic(_: object) -> Evidence:
        held, total = len(arrivals[0][0]), layers[0].spec.experts
        rows = [sum(int(each[sender].sum()) for each in arrivals) for sender in range(ranks.size())]
        arrivals.clear()
        return Evidence(held < total, f"this rank ran {held} of {total} experts, on {rows} rows by sender")

    weights = {stack.weight for stack in stacks}
    trains = any(weight.requires_grad for weight in weights)
    signs: Signs = {"forward": _ALL_TO_ALL, "backward": _ALL_TO_ALL if trains else ()}
    return replace(fully_sharded(network, ranks, ignored_params=weights), signs=signs, inspect=traffic)


def _dealt_out(weight: nn.Parameter, ranks: DeviceMesh) -> nn.Parameter:
    shards = distribute_tensor(weight.detach(), ranks, [Shard(0)], src_data_rank=None)
    param = nn.Parameter(shards, weight.requires_grad)
    if param.requires_grad:  # an expert sums over every rank's tokens, where FSDP takes the mean over ranks
        param.register_hook(lambda grad: grad / ranks.size())  # type: ignore[no-untyped-call]
    return param


def _exchanged(
    own_experts: Callable[[Tensor, Tensor], Tensor],
    ranks: DeviceMesh,
    arrivals: list[Tensor],
    rows: Tensor,
    counts: Tensor,
) -> Tensor:
    """A rank that gets no row takes every step too, or the others would wait for it in the backward pass."""
    exchange = partial(collectives.all_to_all_single_autograd, group=ranks)
    by_rank = counts.chunk(ranks.size())  # as DTensor cuts the experts
    held = len(by_rank[ranks.get_local_rank()])
    coming = exchange(counts, [held] * ranks.size(), [*map(len, by_rank)]).view(-1, held)
    arrivals.append(coming)
    sent, received = [int(each.sum()) for each in by_rank], coming.sum(1).tolist()
    # Rows arrive in order of sender, and the experts need them in order of expert.
    experts = torch.arange(held, device=rows.device).repeat(ranks.size())
    order = experts.repeat_interleave(coming.flatten()).argsort(stable=True)
    done = own_experts(exchange(rows, received, sent)[order], coming.sum(0))
    return exchange(done[order.argsort()], sent, received)
