"""Writes one run's results, so that whatever stops it leaves a folder that tells the truth."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from conformance.errors import InputError
from conformance.files import staged, write_atomically
from conformance.report.folders import EARLIER, NOT_RUN, PLAN, RESULTS, RUN, SHARD, wholly_redone
from conformance.results.case import CaseResult, Task
from conformance.results.run import Run

_WHOLE = "whole"


class ResultWriter:
    """Each result is on disk once it is added. Earlier results stay until all of their run is redone."""

    def __init__(self, root: Path, run: Run, plan: Sequence[Task]) -> None:
        """`plan` is that of all shards. It stays on disk while any of it may be undone."""
        home = root / re.sub(r"[^\w.-]", "_", f"{run.backend}-{run.device.replace(':', '')}")
        self.folder = home if run.shards == 1 else home / f"shard-{run.shards_present[0]}-of-{run.shards}"
        self._home, self._undone = home, set(plan)
        self._turn = FileLock(home / ".locks/turn")  # to move results about, as other shards may be doing
        self._lock = FileLock(home / ".locks" / (_WHOLE if run.shards == 1 else self.folder.name))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._turn, ExitStack() as unless_started:
                unless_started.enter_context(_claimed(self._lock))
                # In this order, so that old results are never found under a new run's description.
                with staged(self.folder / RUN, [_encoded(run)]):
                    for folder in _other_splits(home, run.shards):
                        _set_aside(folder, home)
                        _remove(folder)
                    _set_aside(self.folder, home)
                    (self.folder / PLAN).unlink(missing_ok=True)
                write_atomically(self.folder / PLAN, [msgspec.json.encode(plan)])
                (self.folder / NOT_RUN).unlink(missing_ok=True)
                (self.folder / RESULTS).touch()
                unless_started.pop_all()
        except Timeout:
            raise self._unwritable("another run is writing there; wait, or pass another --out") from None
        except OSError as error:
            raise self._unwritable(error.strerror) from None

    def describe(self, run: Run) -> None:
        """For what is known only at the end."""
        try:
            write_atomically(self.folder / RUN, [_encoded(run)])
        except OSError as error:
            raise self._unwritable(error.strerror) from None

    def add(self, result: CaseResult) -> None:
        try:
            with (self.folder / RESULTS).open("ab") as file:
                file.write(msgspec.json.encode(result) + b"\n")
        except OSError as error:
            raise self._unwritable(error.strerror) from None
        self._undone.discard(result.task)

    def close(self) -> None:
        # What cannot be read cannot be shown to be redone, so it stays, and `report` names it.
        with suppress(OSError, InputError), self._turn:
            if not self._undone:
                (self.folder / PLAN).unlink(missing_ok=True)
            for folder in wholly_redone(self._home) if self.earlier_runs() else ():
                _remove(folder)
        self._lock.release()

    def earlier_runs(self) -> list[Path]:
        return sorted(folder for folder in self._home.iterdir() if EARLIER.fullmatch(folder.name))

    def _unwritable(self, cause: str | None) -> InputError:
        return InputError(f"cannot write results to {self.folder}: {cause}")


def _encoded(run: Run) -> bytes:
    return msgspec.json.format(msgspec.json.encode(run))


def _claimed(lock: FileLock) -> AbstractContextManager[object]:
    """Shards may run side by side, but none of them beside a run in one piece."""
    own = Path(lock.lock_file)
    for rival in own.parent.glob("shard-*" if own.name == _WHOLE else _WHOLE):
        with FileLock(rival, blocking=False):
            pass
    return lock.acquire(blocking=False)


def _other_splits(home: Path, shards: int) -> list[Path]:
    """A run in one piece follows earlier shards, and the reverse."""
    others = [x for x in home.iterdir() if (named := SHARD.fullmatch(x.name)) and int(named[1]) != shards]
    return [*others, home] if shards > 1 else others


def _set_aside(folder: Path, home: Path) -> None:
    """Moves a run's results into the next earlier-N."""
    if not ((folder / RESULTS).exists() and (folder / RESULTS).stat().st_size):
        return
    taken = (int(named[1]) for x in home.iterdir() if (named := EARLIER.fullmatch(x.name)))
    aside = home / f"earlier-{max(taken, default=0) + 1}"
    aside.mkdir()
    for name in (name for name in (PLAN, RUN) if (folder / name).exists()):
        write_atomically(aside / name, [(folder / name).read_bytes()])
    (folder / RESULTS).replace(aside / RESULTS)


def _remove(folder: Path) -> None:
    for name in (RESULTS, NOT_RUN, PLAN, RUN):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # it holds more than that
        folder.rmdir()
