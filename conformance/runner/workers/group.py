"""The workers of one mode: a single one, or one per rank. Under torchrun, that of this rank alone."""

import pickle
import queue
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from conformance.adapter import Mode
from conformance.errors import InputError
from conformance.runner.workers import serve
from conformance.runner.workers.process import ENDED, Worker
from conformance.runner.workers.replay import Replay, Replayed
from conformance.runner.workers.serve import STARTUP_SECONDS, Attempt, Crash, Progress, common, joined
from conformance.runner.workers.torchrun import Launch
from conformance.spec.record import Record, in_sequence

_PIPE_BYTES = 2**16
_GRACE_SECONDS = 5.0  # for a worker's own timer, which can say where it hung
_STRAGGLER_SECONDS = 1.0  # after a crash, for the other ranks to say what became of them


class WorkerGroup:
    def __init__(self, backend: str, device: str, mode: Mode, timeout: float, launch: Launch | None) -> None:
        self._backend, self._mode, self._timeout, self._launch = backend, mode, timeout, launch
        self._replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._early: list[tuple[int, Any]] = []  # a reply that was waited for, and not yet gathered
        self._progress: dict[int, list[Record]] = defaultdict(list)
        self._rendezvous = tempfile.TemporaryDirectory(prefix="conformance-", ignore_cleanup_errors=True)
        self._workers = [
            Worker({**mode.environment, **self._place(rank)}, partial(self._deliver, rank), serve.__name__)
            for rank in range(1 if launch else mode.processes)
        ]
        self.send((backend, device, timeout))

    def serves(self, mode: Mode) -> bool:
        same_ranks = self._launch is not None or mode.processes == self._mode.processes
        return same_ranks and mode.environment == self._mode.environment

    def wait_until_ready(self) -> str:
        """What the adapter says of the device."""
        replies = self._gather(STARTUP_SECONDS)
        if isinstance(crash := joined(replies), Crash):
            raise InputError(f"the {self._backend} backend does not start: {crash.message}")
        return str(replies[0])

    def send(self, request: object) -> None:
        pickled = pickle.dumps(request)
        for worker in self._workers:
            worker.send(pickled)

    def send_ahead(self, request: object) -> bool:
        """While another is still running, if it fits into the pipe of a single worker."""
        if len(self._workers) > 1 or len(pickled := pickle.dumps(request)) > _PIPE_BYTES:
            return False
        self._workers[0].send(pickled)
        return True

    def replies_within(self, seconds: float) -> bool:
        with suppress(queue.Empty):
            self._early.append(self._next_reply(time.monotonic() + seconds))
        return bool(self._early)

    def receive(self) -> Attempt:
        attempt = joined(self._gather(self._timeout))
        progress = [self._progress.pop(rank, []) for rank in range(len(self._workers))]
        if isinstance(attempt, Crash) and not self._launch:
            return replace(attempt, finished=common(list(map(in_sequence, progress))))
        return attempt

    def replay(self, request: Replay) -> Replayed | None:
        """None if a rank did not get through, and then the workers are of no further use."""
        self.send(request)
        replies = [reply for _, reply in sorted(self._gather(self._timeout).items())]
        if not all(isinstance(reply, Replayed) for reply in replies):
            return None
        record = tuple(trace for reply in replies for trace in reply.record)
        return Replayed(record, [finding for reply in replies for finding in reply.wrong])

    def abandon(self, reason: str) -> None:
        """Makes the job that is running, or else the next, a crash. A signal handler may call this."""
        self._deliver(0, Crash(reason))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._rendezvous.cleanup()

    def _place(self, rank: int) -> dict[str, str]:
        if self._launch or self._mode.processes == 1:
            return {}
        return {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(self._mode.processes),
            "LOCAL_WORLD_SIZE": str(self._mode.processes),
            "CONFORMANCE_RENDEZVOUS": self._rendezvous.name,
        }

    def _deliver(self, rank: int, reply: object) -> None:
        self._replies.put((rank, reply))

    def _next_reply(self, deadline: float) -> tuple[int, Any]:
        while True:
            rank, reply = self._replies.get(timeout=max(deadline - time.monotonic(), 0))
            if not isinstance(reply, Progress):
                return rank, reply
            self._progress[rank].append(reply.step)

    def _gather(self, seconds: float) -> dict[int, Any]:
        """Each rank's reply. A crash cuts the wait short, as the others may wait for ever; they give None."""
        replies: dict[int, Any] = {}
        deadline = time.monotonic() + seconds + _GRACE_SECONDS
        while len(replies) < len(self._workers):
            try:
                rank, reply = self._early.pop() if self._early else self._next_reply(deadline)
            except queue.Empty:
                break
            if reply is ENDED:
                reply = Crash(self._workers[rank].cause_of_death(seconds))
            if isinstance(reply, InputError):
                raise reply
            if isinstance(reply, Crash):
                patience = _STRAGGLER_SECONDS if reply.fatal else _GRACE_SECONDS
                deadline = min(deadline, time.monotonic() + patience)
            replies[rank] = reply
        crashed = any(isinstance(reply, Crash) for reply in replies.values())
        silence = None if crashed else Crash(f"timed out after {seconds:g} s")
        return replies | {rank: silence for rank in range(len(self._workers)) if rank not in replies}
