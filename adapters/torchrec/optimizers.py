"""The optimizers: FBGEMM's for the tables, fused into backward, and torch.optim's for the tower."""

from collections.abc import Collection

import torch
from msgspec.structs import replace
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torchrec.optim import RowWiseAdagrad

from conformance import spec
from conformance.adapter import Unsupported


def fuse(param: torch.nn.Parameter, settings: spec.Optimizer, column_shards: int) -> None:
    """Asks for a table's update in backward. Sharding then hands that to FBGEMM's kernel."""
    match settings:
        case spec.SGD() if settings == spec.SGD(lr=settings.lr):
            _apply_optimizer_in_backward(torch.optim.SGD, [param], {"lr": settings.lr})
        case spec.RowwiseAdagrad() if settings.column_shards != column_shards:
            raise Unsupported(
                f"TorchRec keeps one Adagrad sum per shard of a row: {column_shards} in this mode, "
                f"and the case has {settings.column_shards}"
            )
        case spec.RowwiseAdagrad(maximize=False):
            _apply_optimizer_in_backward(RowWiseAdagrad, [param], {"lr": settings.lr, "eps": settings.eps})
        case spec.SGD() | spec.Adagrad() | spec.RowwiseAdagrad():
            raise Unsupported("this adapter fuses only plain SGD and plain row-wise Adagrad")
        case _:
            raise Unsupported(f"FBGEMM has no fused {type(settings).__name__} on the CPU")


def tower_case(case: spec.Case, params: Collection[str]) -> spec.Case:
    """The case as torch.optim should see it, with only the optimizers of these parameters."""
    groups = tuple(spec.Group(name, case.optimizer_for(name)) for name in params)
    if len({type(group.optimizer) for group in groups}) != 1:
        raise Unsupported("this adapter needs a dense tower with one kind of optimizer")
    return replace(case, optimizer=groups[0].optimizer, groups=groups)
