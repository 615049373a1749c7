"""Keeps a framework in a process of its own, since frameworks abort and hang."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import IO

# The worker gets this process's import path, so it runs the same code from any folder.
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from {} import main; main()"
ENDED = object()
# The watchdog's stack, and the native frames that would push the reason for an abort out of sight.
_CLUTTER = re.compile(
    r"^Thread .*\n.* in _follow\n(  File .*\n)*\n?|^ +@ +0x.*\n|^/.*\[0x\w+\]\n", re.MULTILINE
)


class Worker:
    """Runs a module's `main`. Hands each reply to `deliver` from another thread, and at last ENDED."""

    def __init__(
        self, environment: Mapping[str, str], deliver: Callable[[object], None], module: str
    ) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed with the worker
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT.format(module), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"OMP_NUM_THREADS": "1", **os.environ, **environment},  # threads only slow steps this small
            start_new_session=True,  # Ctrl-C is for the runner, which then ends the whole group
        )
        threading.Thread(target=_listen, args=(self._process.stdout, deliver), daemon=True).start()

    def send(self, pickled: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # it has died, which the listener reports
            self._process.stdin.write(pickled)
            self._process.stdin.flush()

    def close(self) -> None:
        if self._process.returncode is None:
            self._kill()
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._log.close()

    def cause_of_death(self, timeout: float) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)  # its pipes close a moment before its status is known
        code = self._kill()
        self._log.seek(0)
        lines = _CLUTTER.sub("", self._log.read().decode(errors="replace")).strip().splitlines()
        starts = [i for i, line in enumerate(lines) if line.startswith(("Timeout (", "Fatal Python error"))]
        shown = lines[max(starts[0] - 6, 0) : starts[0] + 8] if starts else lines[-8:]
        if any(line.startswith("Timeout (") for line in shown):
            cause = f"timed out after {timeout:g} s"
        elif code < 0:
            cause = f"the worker died of {signal.Signals(-code).name}"
        else:
            cause = f"the worker exited with {code}"
        return "\n".join([cause, *(line[:300] for line in shown)])

    def _kill(self) -> int:
        if sys.platform == "win32":
            self._process.kill()
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its children, such as compilers
        return self._process.wait()


def _listen(stream: IO[bytes], deliver: Callable[[object], None]) -> None:
    with stream, contextlib.suppress(Exception):
        while True:
            deliver(pickle.load(stream))
    deliver(ENDED)
