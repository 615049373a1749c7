"""Processes that give the verdicts of a long run, since judging costs more than the steps do."""

import gc
import os
import pickle
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from conformance.results.case import CaseResult
from conformance.runner.verdict import Context, verdict
from conformance.runner.workers.process import ENDED, Worker
from conformance.runner.workers.serve import Attempt, streams
from conformance.spec import Case, limits

_FEWEST_JOBS = 200  # that repay the judges' start
_MOST_JUDGES = 3  # more would wait for the worker
_BEHIND = 12  # verdicts that are due for each judge, before another starts
_MOST_VALUES = 20_000_000  # of a case that is judged beside others, which adds up their memory


def judges_for(jobs: int) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _MOST_JUDGES) if jobs >= _FEWEST_JOBS and cores > 1 else 0


def is_large(case: Case) -> bool:
    return case.steps * limits.values_per_step(case.model, case.data.shape, case.loss) > _MOST_VALUES


class Judges:
    """Nothing depends on them: where one fails or has died, the verdict is None and is left to the caller."""

    def __init__(self, most: int) -> None:
        self._most, self._threads = most, ThreadPoolExecutor(most)
        self._started: list[Worker] = []
        self._idle: SimpleQueue[tuple[Worker, SimpleQueue[Any]]] = SimpleQueue()  # each with its replies
        self._due: list[Future[CaseResult | None]] = []
        self._start_one()

    def submit(self, attempt: Attempt, context: Context) -> Future[CaseResult | None]:
        self._due = [each for each in self._due if not each.done()]
        # With warm caches one keeps up, and another would only crowd the worker.
        if len(self._started) < self._most and len(self._due) >= _BEHIND * len(self._started):
            self._start_one()
        self._due.append(self._threads.submit(self._verdict, attempt, context))
        return self._due[-1]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for judge in self._started:
            judge.close()

    def _start_one(self) -> None:
        replies: SimpleQueue[Any] = SimpleQueue()
        self._started.append(Worker({}, replies.put, __name__))
        self._idle.put((self._started[-1], replies))

    def _verdict(self, attempt: Attempt, context: Context) -> CaseResult | None:
        request = pickle.dumps((attempt, context))
        judge, replies = self._idle.get()
        try:
            judge.send(request)
            reply: tuple[CaseResult | None, bool] = replies.get()
            if reply is ENDED:
                replies.put(ENDED)  # for each later request
                return None
        finally:
            self._idle.put((judge, replies))
        result, has_grown = reply
        if has_grown:
            context.cache.has_grown = True
        return result


def main() -> None:
    requests, replies = streams()
    gc.freeze()
    while requests.peek(1):
        attempt, context = pickle.load(requests)
        try:
            result = verdict(attempt, context)
        except Exception:  # the runner meets it too, and reports it
            result = None
        pickle.dump((result, context.cache.has_grown), replies)
        replies.flush()
