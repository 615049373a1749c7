"""Lets several cores read and compare tensors. NumPy and the system release the interpreter meanwhile."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np

from conformance.tensors.digests import Entry
from conformance.tensors.tensor import CHUNK, LazyTensor

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 4  # more would wait for the interpreter


def is_worth_a_thread(*tensors: Entry | None) -> bool:
    return all(x is None or (isinstance(x, LazyTensor) and x.is_plain and x.size >= CHUNK) for x in tensors)


def in_threads(work: Callable[[T], R], items: Sequence[T], may: Callable[[T], bool]) -> list[R]:
    """The results in order. Items that `may` refuses stay in this thread."""
    settings = np.geterr()

    def quietly(item: T) -> R:
        with np.errstate(**settings):
            return work(item)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        sent = {index: pool.submit(quietly, item) for index, item in enumerate(items) if may(item)}
        kept = {index: work(item) for index, item in enumerate(items) if index not in sent}
        wait(sent.values(), return_when=FIRST_EXCEPTION)  # at one go, as each waking would hold up the others
        return [sent[index].result() if index in sent else kept[index] for index in range(len(items))]
    finally:
        pool.shutdown(cancel_futures=True)
