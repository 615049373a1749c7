"""A trainer whose ranks live in other processes, as those of MegEngine's launcher do."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from conformance.adapter import Unsupported
from conformance.spec import Batch, Case, State, StepResult

from .strategy import Strategy
from .trainer import MegEngineTrainer

_keys = itertools.count()


class RemoteTrainer:
    def __init__(self, case: Case, ranks: Sequence[Connection]) -> None:
        self._ranks, self._key = ranks, next(_keys)
        self._results: list[StepResult] = []
        self._call("build", case)

    def set_state(self, state: State) -> None:
        self._call("set_state", state)

    def get_state(self) -> State:
        return self.rank_states()[0]

    def rank_states(self) -> list[State]:
        return self._call("get_state")

    def train_step(self, batch: Batch) -> StepResult:
        self._results = self._call("train_step", batch)
        return self._results[0]

    def rank_results(self) -> list[StepResult]:
        return self._results

    def save(self, folder: Path) -> None:
        self._call("save", folder)

    def load(self, folder: Path) -> None:
        self._call("load", folder)

    def _call(self, method: str, *arguments: object) -> list[Any]:
        """Every rank's reply. The first failure ends the wait, since the others may wait for that rank."""
        for rank in self._ranks:
            with contextlib.suppress(OSError):  # it has ended, which shows in its reply
                rank.send((self._key, method, arguments))
        replies: dict[object, Any] = {}
        while waiting := [rank for rank in self._ranks if rank not in replies]:
            for rank in set(waiting).intersection(wait(waiting)):
                replies[rank] = self._reply(rank)
        for reply in replies.values():
            if isinstance(reply, Unsupported):
                raise reply
        return [replies[rank] for rank in self._ranks]

    def _reply(self, rank: Connection) -> Any:
        try:
            reply = rank.recv()
        except (EOFError, OSError):
            reply = RuntimeError("its process ended")
        if isinstance(reply, RuntimeError):
            raise RuntimeError(f"rank {self._ranks.index(rank)}: {reply}")
        return reply


def serve(connection: Connection, strategy: Callable[[], Strategy]) -> None:
    """One rank: answers calls until the other end closes."""
    trainers: dict[int, MegEngineTrainer] = {}
    while True:
        try:
            key, method, arguments = connection.recv()
        except (EOFError, OSError):
            return
        try:
            reply = None
            if method == "build":
                trainers.pop(key - 2, None)  # a resume needs the previous trainer, but no older one
                trainers[key] = MegEngineTrainer(arguments[0], strategy())
            else:
                reply = getattr(trainers[key], method)(*arguments)
        except Unsupported as lack:
            reply = lack
        except Exception as error:
            reply = RuntimeError(f"{type(error).__name__}: {error}")
        with contextlib.suppress(OSError):
            connection.send(reply)
