"""The worker process: takes pickled jobs on standard input, and answers on standard output."""

import faulthandler
import gc
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import BufferedReader, BufferedWriter

from conformance.adapter import Adapter, BadComponent, Unsupported
from conformance.errors import InputError
from conformance.runner.backends import load_adapter
from conformance.runner.workers.contract import BrokenContract
from conformance.runner.workers.execute import Job, UnsupportedFeatures, each_step
from conformance.runner.workers.replay import Replay, replay
from conformance.runner.workers.torchrun import current_launch
from conformance.spec.record import Record, Trace, in_sequence

STARTUP_SECONDS = 300.0


@dataclass(frozen=True)
class Crash:
    """An exception, an abort or a hang."""

    message: str
    fatal: bool = True  # the workers are of no further use
    broke_contract: bool = False  # the adapter did, and not the framework
    finished: Record = ()  # the steps before it, where a known bug might excuse it


@dataclass(frozen=True)
class Progress:
    """A step that is sent ahead, since an abort would take it along."""

    step: Record


Attempt = Record | Unsupported | Crash


def is_fatal(reply: Attempt) -> bool:
    return isinstance(reply, Crash) and reply.fatal


def joined(replies: Mapping[int, Attempt | None]) -> Attempt:
    """What all the ranks did, from the reply of each process in order of arrival."""
    if crashes := {rank: reply for rank, reply in replies.items() if isinstance(reply, Crash)}:
        return _as_one(crashes, fatal=len(crashes) < len(replies)) if len(replies) > 1 else crashes[0]
    records = [reply for _, reply in sorted(replies.items()) if isinstance(reply, tuple)]
    refusals = [reply for reply in replies.values() if isinstance(reply, Unsupported)]
    if records and refusals:
        return Crash(f"only some ranks refused the case: {refusals[0]}")
    return refusals[0] if refusals else tuple(trace for record in records for trace in record)


def _as_one(crashes: Mapping[int, Crash], *, fatal: bool) -> Crash:
    """Each different message once, the earliest first: later ones are often its echoes."""
    ranks: dict[str, list[str]] = {}
    for rank, crash in crashes.items():
        ranks.setdefault(crash.message, []).append(str(rank))
    lines = (f"rank {', '.join(sorted(each))}: {message}" for message, each in ranks.items())
    fatal = fatal or any(crash.fatal for crash in crashes.values())
    finished = common([crash.finished for _, crash in sorted(crashes.items())])
    return Crash("\n".join(lines), fatal, any(crash.broke_contract for crash in crashes.values()), finished)


def common(records: Sequence[Record]) -> Record:
    """The steps that every process finished, from the record of each."""
    count = min(len(record[0].steps) if record else 0 for record in records)
    return tuple(Trace(t.initial, t.steps[:count]) for record in records for t in record) if count else ()


def streams() -> tuple[BufferedReader, BufferedWriter]:
    """For requests and replies. From here on, the process ends with the runner."""
    # Frameworks print, so the two streams move aside and all printing goes to standard error.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable()
    threading.Thread(target=_follow, args=(os.getppid(),), daemon=True).start()
    return requests, replies


def main() -> None:
    requests, replies = streams()
    backend, device, timeout = pickle.load(requests)

    def answer(work: Callable[[], object], seconds: float) -> None:
        # This timer needs no interpreter lock, so it ends a hung worker even if the runner is gone.
        faulthandler.dump_traceback_later(seconds, exit=True)
        reply = _pickled(work)
        faulthandler.cancel_dump_traceback_later()
        with suppress(OSError):  # a later crash is explained by what is printed from here on
            os.lseek(2, 0, os.SEEK_SET)
            os.ftruncate(2, 0)
        replies.write(reply)
        replies.flush()

    def send_ahead(step: Record) -> None:
        replies.write(pickle.dumps(Progress(step)))
        replies.flush()

    gc.disable()  # a framework's modules are no garbage, and searching them is a fifth of its start
    adapter = load_adapter(backend)
    answer(partial(_open, adapter, device), STARTUP_SECONDS)
    gc.freeze()
    gc.enable()
    work = _attempt_with_peers if current_launch() else partial(attempt, send_ahead=send_ahead)
    while requests.peek(1):
        request = pickle.load(requests)
        answer(partial(replay if isinstance(request, Replay) else work, adapter, device, *request), timeout)
    sys.stderr.flush()
    _leave()


def _follow(runner: int) -> None:
    """A runner that is killed cannot end its workers."""
    while os.getppid() == runner:
        time.sleep(0.5)
    _leave()


def _leave() -> None:
    """With all children, and at once: some frameworks hang or abort while they shut down."""
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)  # a worker leads its own group
    os._exit(0)


def _open(adapter: Adapter, device: str) -> str | InputError:
    try:
        return adapter.open_device(device)
    except InputError as error:
        return error
    except ImportError as error:
        return InputError(f"the {adapter.name} backend does not import: {error}")


def attempt(
    adapter: Adapter,
    device: str,
    job: Job,
    declared_errors: Sequence[str] = (),
    send_ahead: Callable[[Record], None] = lambda _: None,
) -> Attempt:
    steps = []
    try:
        for step in each_step(adapter, job, device):
            steps.append(step)
            if declared_errors:
                send_ahead(step)
        return in_sequence(steps)
    except BrokenContract as broken:
        return Crash(str(broken), fatal=False, broke_contract=True)
    except UnsupportedFeatures as refusal:
        return refusal
    except Unsupported as refusal:
        return Unsupported(str(refusal) or "the adapter gave no reason")
    except Exception as error:
        if any(re.search(pattern, _described(error)) for pattern in declared_errors):
            return Crash(_described(error), fatal=False, finished=in_sequence(steps))
        raise


def _attempt_with_peers(adapter: Adapter, device: str, job: Job, declared_errors: Sequence[str]) -> Attempt:
    """Under torchrun the other ranks answer to other runners, so their replies come through the group."""
    assert adapter.gather
    replies = adapter.gather(pickle.dumps(attempt(adapter, device, job, declared_errors)))
    return joined(dict(enumerate(map(pickle.loads, replies))))


def _pickled(work: Callable[[], object]) -> bytes:
    try:
        return pickle.dumps(work())
    except BadComponent as error:  # it ends the run
        return pickle.dumps(error)
    except Exception as error:
        return pickle.dumps(Crash(_described(error)))


def _described(error: Exception) -> str:
    frames = traceback.format_list(traceback.extract_tb(error.__traceback__)[-3:])
    return f"{type(error).__name__}: {str(error)[:2000]}\n{''.join(frames)}".rstrip()
