"""Brings the ranks of a process group to one view, so that all of them take the same trials."""

import math
from typing import Any, TypeVar

import torch
from torch import distributed

from conformance.frameworks.torch.devices import widened
from conformance.frameworks.torch.training import is_distributed

T = TypeVar("T")


def count() -> int:
    return distributed.get_world_size() if is_distributed() else 1


def is_first() -> bool:
    return not is_distributed() or distributed.get_rank() == 0


def gathered(value: T) -> list[T]:
    values = [value] * count()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def mean(value: float) -> float:
    return sum(gathered(value)) / count()


def local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def whole(tensor: Any) -> torch.Tensor:
    """Dense, and with every rank's shard."""
    full: torch.Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return full if full.layout == torch.strided else full.to_dense()


def sharded_like(values: torch.Tensor, tensor: Any) -> torch.Tensor:
    if not hasattr(tensor, "full_tensor"):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, tensor.device_mesh, tensor.placements)


def mean_gradients(
    grads: dict[str, torch.Tensor], params: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """What data parallelism should give. Where the framework has averaged them, this changes nothing."""
    names = set().union(*gathered(set(grads)))
    found = {}
    for name in filter(names.__contains__, params):
        grad = grads[name] if name in grads else torch.zeros_like(params[name])
        found[name] = whole(grad)
        if count() > 1 and not hasattr(grad, "full_tensor"):
            found[name] = found[name].contiguous() / count()
            distributed.all_reduce(found[name])
    return found


def length(tensor: torch.Tensor) -> float:
    flat = whole(tensor).detach().reshape(-1)
    return math.hypot(*(float(widened(chunk).norm()) for chunk in flat.split(1 << 18)))


def differing(params: dict[str, torch.Tensor]) -> list[str]:
    """Those that every rank should hold alike, and does not."""
    if count() == 1:
        return []
    lengths = gathered({name: length(x) for name, x in params.items() if not hasattr(x, "full_tensor")})
    return [name for name in lengths[0] if len({str(each.get(name)) for each in lengths}) > 1]
