"""Gathers a DTensor only while it is being read, so that no rank holds a whole model.

Gathering is a collective, and ranks need not read the same tensors: one may have a fault to explain. So
in each round every rank says which tensor it wants, and all gather those. One that is done goes on serving.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from conformance.errors import InputError
from conformance.tensors.arrays import SameArray, is_instance, loaded, to_tensor
from conformance.tensors.sharded import Cut, Sharded
from conformance.tensors.tensor import Array, LazyTensor
from conformance.tensors.views import deferred


class _Offered(NamedTuple):
    tensors: list[Any]
    meshes: dict[Any, set[int]]  # with their ranks


_offered: ContextVar[_Offered | None] = ContextVar("offered", default=None)


@contextmanager
def gathering() -> Iterator[None]:
    """Every rank opens the same sharded sources in the block, then reads any, and none after it."""
    offered = _Offered([], {})
    token = _offered.set(offered)
    try:
        yield
    except InputError:
        _serve(offered)
        raise
    else:
        _serve(offered)
    finally:
        _offered.reset(token)


def gathered_on_demand(name: str, value: Any) -> LazyTensor:
    """Outside `gathering` a DTensor is gathered at once."""
    offered = _offered.get()
    if offered is None or not is_instance(value, "torch.distributed.tensor", "DTensor"):
        return to_tensor(name, value)
    if (coordinates := value.device_mesh.get_coordinate()) is None:
        raise InputError(f"cannot read {name!r}: this rank is not on its mesh")
    local = to_tensor(name, value.detach().to_local())
    whole = deferred(tuple(value.shape), local.dtype, partial(_fetch, offered, len(offered.tensors), name))
    offered.tensors.append(value.detach())
    if value.device_mesh not in offered.meshes:
        offered.meshes[value.device_mesh] = set(value.device_mesh.mesh.flatten().tolist())
    cuts = tuple(
        Cut(type(placement).__name__, getattr(placement, "dim", None), coordinate)
        for placement, coordinate in zip(value.placements, coordinates, strict=True)
    )
    return Sharded(whole.shape, whole.dtype, whole.read, storage=SameArray(value), local=local, cuts=cuts)


def _fetch(offered: _Offered, index: int, name: str) -> Array:
    for wanted in _wishes(offered, {index}):
        whole = offered.tensors[wanted].full_tensor()
        if wanted == index:
            own = to_tensor(name, whole).load()
    return own


def _serve(offered: _Offered) -> None:
    while offered.tensors and (wishes := _wishes(offered, set())):
        for wanted in wishes:
            offered.tensors[wanted].full_tensor()


def _wishes(offered: _Offered, own: set[int]) -> list[int]:
    """Of all the ranks that share these tensors. Others, such as a generator's, need not take part."""
    distributed, everyone = loaded("torch.distributed"), set[int]().union(*offered.meshes.values())
    widest = next((mesh for mesh, ranks in offered.meshes.items() if ranks == everyone), None)
    for group in [None] if widest is None else widest.get_all_groups():
        heard: list[set[int]] = [own] * distributed.get_world_size(group)
        distributed.all_gather_object(heard, own, group)
        own = set().union(*heard)
    return sorted(own)
