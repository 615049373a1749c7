"""The worker process: takes pickled jobs on standard input, and answers on standard output."""

import faulthandler
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from conformance.adapter import Adapter, Unsupported
from conformance.errors import InputError
from conformance.runner.backends import load_adapter
from conformance.runner.execute import Job, execute
from conformance.runner.launch import current_launch
from conformance.spec.record import Record

STARTUP_SECONDS = 300.0


@dataclass(frozen=True)
class Crash:
    """An exception, an abort or a hang."""

    message: str


Attempt = Record | Unsupported | Crash


def joined(replies: Sequence[Record | Unsupported]) -> Attempt:
    """What all the ranks did, from the reply of each process."""
    records = [reply for reply in replies if not isinstance(reply, Unsupported)]
    lacks = [reply for reply in replies if isinstance(reply, Unsupported)]
    if records and lacks:
        return Crash(f"only some ranks refused the case: {lacks[0]}")
    return lacks[0] if lacks else tuple(trace for record in records for trace in record)


def main() -> None:
    # Frameworks print, so the two streams move aside and all printing goes to standard error.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable()
    backend, device, timeout = pickle.load(requests)

    def answer(work: Callable[[], object], seconds: float) -> None:
        # This timer needs no interpreter lock, so it ends a hung worker even if the runner is gone.
        faulthandler.dump_traceback_later(seconds, exit=True)
        reply = _attempt(work)
        faulthandler.cancel_dump_traceback_later()
        replies.write(reply)
        replies.flush()

    adapter = load_adapter(backend)
    answer(partial(_open, adapter, device), STARTUP_SECONDS)
    work = _execute_with_peers if current_launch() else _execute
    while requests.peek(1):  # type: ignore[attr-defined]
        answer(partial(work, adapter, pickle.load(requests), device), timeout)
    sys.stderr.flush()
    os._exit(0)  # some frameworks hang or abort while they shut down


def _open(adapter: Adapter, device: str) -> str | InputError:
    try:
        return adapter.open_device(device)
    except InputError as error:
        return error
    except ImportError as error:
        return InputError(f"the {adapter.name} backend does not import: {error}")


def _execute(adapter: Adapter, job: Job, device: str) -> Record | Unsupported:
    try:
        return execute(adapter, job, device)
    except Unsupported as lack:
        return Unsupported(str(lack) or "the adapter gave no reason")


def _execute_with_peers(adapter: Adapter, job: Job, device: str) -> Attempt:
    """Under torchrun the other ranks answer to other runners, so their replies come through the group."""
    assert adapter.gather
    replies = adapter.gather(pickle.dumps(_execute(adapter, job, device)))
    return joined([pickle.loads(reply) for reply in replies])


def _attempt(work: Callable[[], object]) -> bytes:
    try:
        return pickle.dumps(work())
    except Exception as error:
        frames = traceback.format_list(traceback.extract_tb(error.__traceback__)[-3:])
        return pickle.dumps(Crash(f"{type(error).__name__}: {str(error)[:2000]}\n{''.join(frames)}".rstrip()))
