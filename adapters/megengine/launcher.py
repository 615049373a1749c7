"""Data parallelism on MegEngine's own launcher and NCCL, with a rank per GPU."""

import multiprocessing
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import megengine
import megengine.distributed as dist

from conformance.adapter import Unsupported

from .device import open_device
from .remote import serve
from .strategy import Strategy

_RANKS = 2  # the cases' smallest micro-batches do not split much further


class AllReduced(Strategy):
    def __init__(self) -> None:
        self.shard = dist.get_rank(), dist.get_world_size()
        self._reduced = 0

    def callbacks(self) -> list[Callable[..., Any]]:
        return [dist.make_allreduce_cb("mean"), self._count]

    def _count(self, param: megengine.Tensor, pending_grad: object) -> object:
        self._reduced += 1
        return pending_grad

    def evidence(self) -> tuple[bool, str]:
        count, self._reduced = self._reduced, 0
        return count > 0, f"make_allreduce_cb averaged {count} gradients over {self.shard[1]} GPUs"


@cache  # one launch serves every case
def launched_ranks(device: str) -> tuple[Connection, ...]:
    if device != "cuda":
        raise Unsupported(f"dist.launcher gives each rank a GPU of its own, so it cannot run on {device}")
    if (count := megengine.get_device_count("gpu")) < _RANKS:
        raise Unsupported(f"dist.launcher needs {_RANKS} GPUs, and MegEngine finds {count}")
    # The launcher forks, which MegEngine allows only in a process that has not used it yet.
    context = multiprocessing.get_context("spawn")
    ours, theirs = zip(*(context.Pipe() for _ in range(_RANKS)), strict=True)
    context.Process(target=_launch, args=(theirs,)).start()
    for connection in theirs:
        connection.close()  # so that the end of the launch shows as the end of the connections
    return tuple(ours)


def _launch(connections: tuple[Connection, ...]) -> None:
    multiprocessing.set_start_method("fork", force=True)  # a process that was spawned would spawn its own

    @dist.launcher(n_gpus=len(connections), device_type="gpu")  # type: ignore[untyped-decorator]
    def rank() -> None:
        open_device(f"cuda:{dist.get_rank()}")
        serve(connections[dist.get_rank()], AllReduced)

    rank()
