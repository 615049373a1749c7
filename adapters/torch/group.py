"""The process group, which a worker joins once and keeps, and the meshes over it."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from conformance.adapter import Unsupported

T = TypeVar("T")


def join(device: str) -> str:
    """Joins the other ranks, and returns this rank's own device."""
    _connect()
    if device == "cpu":
        return device
    ranks, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    if device != "cuda":
        raise Unsupported(f"NCCL needs a GPU for each rank, so the device must be cuda, not {device}")
    if ranks > gpus:
        raise Unsupported(f"NCCL needs a GPU for each of {ranks} ranks, and this machine has {gpus}")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return f"cuda:{torch.cuda.current_device()}"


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
    # A file needs no port, whereas torch's TCP store listens on every interface.
    folder = os.environ.get("CONFORMANCE_RENDEZVOUS")
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
        init_method=f"file://{Path(folder, 'store').absolute()}" if folder else "env://",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
