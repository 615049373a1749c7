"""The workers of one mode: a single one, or one per rank."""

import queue
import tempfile
import time
from functools import partial
from typing import Any

from conformance.adapter import Mode, Unsupported
from conformance.errors import InputError
from conformance.runner.serve import STARTUP_SECONDS, Attempt, Crash
from conformance.runner.worker import ENDED, Worker

_GRACE_SECONDS = 5.0  # for a worker's own timer, which can say where it hung


class Team:
    def __init__(self, backend: str, device: str, mode: Mode, timeout: float) -> None:
        self._backend, self._mode, self._timeout = backend, mode, timeout
        self._replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._rendezvous = tempfile.TemporaryDirectory(prefix="conformance-", ignore_cleanup_errors=True)
        self._workers = [
            Worker({**mode.environment, **self._place(rank)}, partial(self._deliver, rank))
            for rank in range(mode.processes)
        ]
        self.send((backend, device, timeout))

    def serves(self, mode: Mode) -> bool:
        return (mode.environment, mode.processes) == (self._mode.environment, self._mode.processes)

    def wait_until_ready(self) -> str:
        """What the adapter says of the device."""
        replies = self._gather(STARTUP_SECONDS)
        if isinstance(replies, Crash):
            raise InputError(f"the {self._backend} backend does not start: {replies.message}")
        return str(replies[0])

    def send(self, request: object) -> None:
        for worker in self._workers:
            worker.send(request)

    def receive(self) -> Attempt:
        replies = self._gather(self._timeout)
        if isinstance(replies, Crash):
            return replies
        lacking = [reply for reply in replies if isinstance(reply, Unsupported)]
        if len(lacking) == len(replies):
            return lacking[0]
        if lacking:
            return Crash(f"only some ranks refused the case: {lacking[0]}")
        return tuple(trace for record in replies for trace in record)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._rendezvous.cleanup()

    def _place(self, rank: int) -> dict[str, str]:
        if self._mode.processes == 1:
            return {}
        return {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(self._mode.processes),
            "CONFORMANCE_RENDEZVOUS": self._rendezvous.name,
        }

    def _deliver(self, rank: int, reply: object) -> None:
        self._replies.put((rank, reply))

    def _gather(self, seconds: float) -> list[Any] | Crash:
        """A reply per rank. The first crash ends the wait, since the other ranks may wait for ever."""
        replies: dict[int, Any] = {}
        deadline = time.monotonic() + seconds + _GRACE_SECONDS
        while len(replies) < len(self._workers):
            try:
                rank, reply = self._replies.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                return Crash(f"timed out after {seconds:g} s")
            if reply is ENDED:
                reply = Crash(self._workers[rank].cause_of_death(seconds))
            if isinstance(reply, InputError):
                raise reply
            if isinstance(reply, Crash):
                return Crash(f"rank {rank}: {reply.message}") if len(self._workers) > 1 else reply
            replies[rank] = reply
        return [replies[rank] for rank in sorted(replies)]
