"""Writes one run's results, so that whatever stops it leaves a folder that tells the truth."""

import os
import re
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from conformance.errors import InputError
from conformance.report.folders import RESULTS, RUN
from conformance.report.result import Result, Run


class ResultWriter:
    """Replaces the earlier results of a backend and device. Each result is on disk once it is added."""

    def __init__(self, root: Path, run: Run) -> None:
        home = root / re.sub(r"[^\w.-]", "_", f"{run.backend}-{run.device.replace(':', '')}")
        self.folder = home if run.shards == 1 else home / f"shard-{run.shards_present[0]}-of-{run.shards}"
        self._locks = ExitStack()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock(self.folder, shared=False)
            if self.folder != home:
                self._lock(home, shared=True)
            draft = self.folder / f"{RUN}.part"
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(run)))
            # In this order, so that old results are never found under a new run's description.
            _withdraw_other_splits(home, run.shards)
            (self.folder / RESULTS).write_bytes(b"")
            draft.replace(self.folder / RUN)
        except OSError as error:
            self.close()
            raise self._unwritable(error) from None

    def add(self, result: Result) -> None:
        try:
            with (self.folder / RESULTS).open("ab") as file:
                file.write(msgspec.json.encode(result) + b"\n")
        except OSError as error:
            raise self._unwritable(error) from None

    def close(self) -> None:
        self._locks.close()

    def _lock(self, folder: Path, *, shared: bool) -> None:
        """The system lets go of it however this process ends."""
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            self._locks.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise OSError(
                    error.errno, "another run is writing there; wait, or pass another --out"
                ) from None
            except OSError:
                pass  # a file system without locks

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"cannot write results to {self.folder}: {error.strerror}")


def _withdraw_other_splits(home: Path, shards: int) -> None:
    """A run in one piece replaces earlier shards, and the reverse."""
    others = [folder for folder in home.glob("shard-*-of-*") if not folder.name.endswith(f"-of-{shards}")]
    for folder in [*others, home] if shards > 1 else others:
        for name in (RUN, RESULTS):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
