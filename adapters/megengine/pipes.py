"""Data parallelism between two local processes. MegEngine's own collectives need NCCL and a server."""

import contextlib
import os
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from megengine import Tensor

from conformance.spec import Array

from .device import to_numpy
from .strategy import Strategy


class Pipes:
    """A named pipe to the other rank, and one back."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.rank = rank
        paths = [folder / f"from-rank{sender}" for sender in range(2)]
        for path in paths:
            with contextlib.suppress(FileExistsError):
                os.mkfifo(path)
        # Opening waits for the other end, so both ranks go in the same order.
        ends = [path.open("wb" if sender == rank else "rb") for sender, path in enumerate(paths)]
        self._outgoing, self._incoming = ends[rank], ends[1 - rank]

    def swap(self, own: Array) -> Array:
        """A pipe holds little, so the ranks take turns."""
        if self.rank == 0:
            self._send(own)
        other: Array = pickle.load(self._incoming)
        if self.rank == 1:
            self._send(own)
        return other

    def _send(self, array: Array) -> None:
        pickle.dump(array, self._outgoing)
        self._outgoing.flush()


@cache  # one pair serves every case
def pipes_of_this_rank() -> Pipes:
    return Pipes(Path(os.environ["CONFORMANCE_RENDEZVOUS"]), int(os.environ["RANK"]))


class Piped(Strategy):
    def __init__(self, pipes: Pipes) -> None:
        self.shard, self._pipes, self._averaged = (pipes.rank, 2), pipes, 0

    def callbacks(self) -> list[Callable[..., Any]]:
        return [self._average]

    def _average(self, param: Tensor, grad: Tensor) -> Tensor:
        self._averaged += 1
        return (grad + Tensor(self._pipes.swap(to_numpy(grad)))) / 2

    def evidence(self) -> tuple[bool, str]:
        count, self._averaged = self._averaged, 0
        return count > 0, (
            f"a GradManager callback averaged {count} gradients between 2 local processes, "
            "over named pipes and not MegEngine's collectives"
        )
