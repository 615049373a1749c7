"""Strategies that shard each operator in one stated way, and leave the rest to DTensor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.adapter import Unsupported
from conformance.spec import Case

from .attention import Attention
from .device import placed_like
from .evidence import Evidence
from .execution import Execution
from .group import gather, mesh
from .model import Network, SamePadded, called_layers
from .tensor_parallel import OnMesh


class _Axes(NamedTuple):
    """Which axis of each operand a role splits. The others are replicated."""

    input: int | None = None
    weight: int | None = None
    bias: int | None = None


_COMMON = {"batch": _Axes(input=0), "output": _Axes(weight=0, bias=0), "replicated": _Axes()}
_LINEAR = _COMMON | {"contracted": _Axes(input=-1, weight=1)}
_CONV = _COMMON | {"contracted": _Axes(input=1, weight=1)}
_ROLES: dict[type, dict[str, _Axes]] = {
    nn.Linear: _LINEAR,
    Attention: _LINEAR,  # for each of its four projections
    nn.Conv1d: _CONV,
    nn.Conv2d: _CONV,
    nn.Conv3d: _CONV,
    nn.Embedding: _COMMON | {"output": _Axes(weight=1), "contracted": _Axes(weight=0)},
}


def shard_operators(roles: Sequence[str], network: Network, case: Case) -> Execution:
    """`roles` says what each axis of the mesh splits."""
    ranks = mesh(network.device.type, *("outer", "inner")[: len(roles)])
    layers = (layer.conv if isinstance(layer, SamePadded) else layer for layer in called_layers(network))
    operators = list(dict.fromkeys(layer for layer in layers if type(layer) in _ROLES))  # a shared one once
    if not operators:
        raise Unsupported("the model calls no Linear, Conv, Embedding or Attention, which these modes shard")
    seen: dict[str, None] = {}
    for operator in operators:
        _shard(operator, ranks, [_ROLES[type(operator)][role] for role in roles], seen)
    return Execution(
        OnMesh(network, [module for operator in operators for module in operator.modules()], ranks),
        around_pass=lambda _: _dtensor_settings(ranks),
        inspect=lambda _: Evidence(bool(seen), "; ".join(seen) or "no sharded operator ran"),
    )


@contextmanager
def _dtensor_settings(ranks: DeviceMesh) -> Iterator[None]:
    """DTensor has no rule for the CPU's fused attention kernel, and masks are plain tensors."""
    with (
        sdpa_kernel(SDPBackend.MATH) if ranks.device_type == "cpu" else nullcontext(),
        implicit_replication(),
    ):
        yield


def _shard(operator: nn.Module, ranks: DeviceMesh, axes: Sequence[_Axes], seen: dict[str, None]) -> None:
    """Plain tensors go in and come out. `seen` collects the placements that the operator really ran with."""

    def placements(operand: str, x: Tensor) -> list[Placement]:
        split = (getattr(each, operand) for each in axes)
        return [Replicate() if axis is None else Shard(axis % x.ndim) for axis in split]

    def scatter(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        x, *batch = arguments
        return DTensor.from_local(x, ranks).redistribute(ranks, placements("input", x)), *batch

    def collect(_: nn.Module, arguments: tuple[Any, ...], output: DTensor) -> Tensor:
        operands = {"input": arguments[0], "weight": next(operator.parameters()), "output": output}
        seen[", ".join(f"{name} {''.join(map(str, x.placements))}" for name, x in operands.items())] = None
        if operands["weight"].ndim > 2:
            _require_fitting_shards(output)
        return output.full_tensor()

    for module in operator.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            shards = distribute_tensor(param.detach(), ranks, placements(name, param), src_data_rank=None)
            setattr(module, name, _parameter(shards, param.requires_grad))
    operator.register_forward_pre_hook(scatter)
    operator.register_forward_hook(collect)


def _require_fitting_shards(x: DTensor) -> None:
    """Left alone, a misfit shows as some error of the next layer, or gloo aborts."""
    due = placed_like(x, np.empty(x.shape, np.float32))
    assert isinstance(due, DTensor)
    for held, wanted in gather((x.to_local().shape, due.to_local().shape)):
        if held != wanted:
            raise RuntimeError(
                f"a convolution's shard has shape {tuple(held)}, and should have {tuple(wanted)}"
            )


def _parameter(shards: DTensor, trains: bool) -> nn.Parameter:
    param = nn.Parameter(shards, trains)
    if trains:  # left to itself, DTensor keeps a gradient as one unreduced term per rank
        param.register_hook(lambda grad: grad.redistribute(placements=shards.placements))  # type: ignore[no-untyped-call]
    return param
