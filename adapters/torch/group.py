"""The process group, which a worker joins once and keeps, and the meshes over it."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from conformance.adapter import Unsupported

from .collectives import Accelerator, backend_for, refusal

T = TypeVar("T")


def join(device: str, mode: str = "") -> str:
    """Joins the other ranks, and returns this rank's own device."""
    _connect()
    if device == "cpu":
        return device
    kind, _, number = device.partition(":")
    accelerator = _accelerator(kind)
    if reason := refusal(accelerator, _local_ranks(), mode, device):
        raise Unsupported(reason)
    index = int(number or int(os.environ["LOCAL_RANK"]) % accelerator.devices)
    torch.accelerator.set_device_index(index)
    return f"{kind}:{index}"


def carrier(device: torch.device) -> str:
    """The backend that the group really has for this device."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))[device.type]


def goes_through_host(device: torch.device) -> bool:
    return device.type != "cpu" and carrier(device) == "gloo"


def whole(x: DTensor) -> torch.Tensor:
    """For reading a result. gloo gathers a DTensor only on the CPU."""
    if goes_through_host(x.device):
        ranks = mesh("cpu", *x.device_mesh.mesh_dim_names or ())
        x = DTensor.from_local(x.to_local().cpu(), ranks, x.placements, shape=x.shape, stride=x.stride())
    return x.full_tensor()


def gather(value: T) -> list[T]:
    """Every rank's value, in order of rank."""
    _connect()
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@cache
def mesh(device_type: str, *axes: str) -> DeviceMesh:
    """Later axes have two ranks each, and the first has the rest. Kept, since each opens connections."""
    later = (2,) * (len(axes) - 1)
    first = dist.get_world_size() // 2 ** len(later)
    return init_device_mesh(device_type, (first, *later), mesh_dim_names=axes)


@cache
def _connect() -> None:
    if not dist.is_torchelastic_launched():  # on a cluster the interface is the user's choice
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    backends = "gloo"
    device = torch.accelerator.current_accelerator(check_available=True)
    if device and (backend := backend_for(_accelerator(device.type), _local_ranks())):
        backends = f"cpu:gloo,{device.type}:{backend}"
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if ranks == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backends, store=store, rank=rank, world_size=ranks)
        return
    # A file needs no port, whereas torch's TCP store listens on every interface.
    folder = os.environ.get("CONFORMANCE_RENDEZVOUS")
    meeting = f"file://{Path(folder, 'store').absolute()}" if folder else "env://"
    dist.init_process_group(backends, meeting, rank=rank, world_size=ranks)


def _local_ranks() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"])


def _accelerator(kind: str) -> Accelerator:
    """A vendor's package enters its backend in these tables. The one called fake exchanges nothing."""
    candidates = dict.fromkeys([dist.Backend.default_device_backend_map.get(kind, "gloo"), "gloo"])
    backends = (
        name
        for name in candidates
        if name != "fake"
        and dist.is_backend_available(name)
        and kind in dist.Backend.backend_capability[name]
    )
    return Accelerator(kind, torch.get_device_module(kind).device_count(), tuple(backends))
