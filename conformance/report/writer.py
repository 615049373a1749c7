"""Writes one run's results, so that whatever stops it leaves a folder that tells the truth."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from conformance.errors import InputError
from conformance.report.folders import EARLIER, NOT_RUN, PLAN, RESULTS, RUN, SHARD, wholly_redone
from conformance.results.case import CaseResult, Task
from conformance.results.run import Run


class ResultWriter:
    """Each result is on disk once it is added. Earlier results stay until all of their run is redone."""

    def __init__(self, root: Path, run: Run, plan: Sequence[Task]) -> None:
        """`plan` is that of all shards. It stays on disk while any of it may be undone."""
        home = root / re.sub(r"[^\w.-]", "_", f"{run.backend}-{run.device.replace(':', '')}")
        self.folder = home if run.shards == 1 else home / f"shard-{run.shards_present[0]}-of-{run.shards}"
        self._home, self._locks, self._undone = home, ExitStack(), set(plan)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._locks.enter_context(_locked(self.folder))
            if self.folder != home:
                self._locks.enter_context(_locked(home, shared=True))
            draft = self.folder / f"{RUN}.part"
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(run)))
            with _locked(root, wait=True):  # the other shards of this run may be doing the same
                # In this order, so that old results are never found under a new run's description.
                for folder in _other_splits(home, run.shards):
                    _set_aside(folder, home)
                    _remove(folder)
                _set_aside(self.folder, home)
                (self.folder / PLAN).unlink(missing_ok=True)
                draft.replace(self.folder / RUN)
                draft.write_bytes(msgspec.json.encode(plan))
                draft.replace(self.folder / PLAN)
                (self.folder / NOT_RUN).unlink(missing_ok=True)
                (self.folder / RESULTS).touch()
        except OSError as error:
            self._locks.close()
            raise self._unwritable(error) from None

    def add(self, result: CaseResult) -> None:
        try:
            with (self.folder / RESULTS).open("ab") as file:
                file.write(msgspec.json.encode(result) + b"\n")
        except OSError as error:
            raise self._unwritable(error) from None
        self._undone.discard(result.task)

    def close(self) -> None:
        # What cannot be read cannot be shown to be redone, so it stays, and `report` names it.
        with self._locks, suppress(OSError, InputError), _locked(self._home.parent, wait=True):
            if not self._undone:
                (self.folder / PLAN).unlink(missing_ok=True)
            for folder in wholly_redone(self._home) if self.earlier_runs() else ():
                _remove(folder)

    def earlier_runs(self) -> list[Path]:
        return sorted(folder for folder in self._home.iterdir() if EARLIER.fullmatch(folder.name))

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"cannot write results to {self.folder}: {error.strerror}")


@contextmanager
def _locked(folder: Path, *, shared: bool = False, wait: bool = False) -> Iterator[None]:
    """The system lets go of it however this process ends."""
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            try:
                fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise OSError(
                    error.errno, "another run is writing there; wait, or pass another --out"
                ) from None
            except OSError:
                pass  # a file system without locks
        yield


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
        shutil.copyfile(folder / name, aside / f"{name}.part")
        (aside / f"{name}.part").replace(aside / name)
    (folder / RESULTS).replace(aside / RESULTS)


def _remove(folder: Path) -> None:
    for name in (RESULTS, NOT_RUN, PLAN, RUN):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # it holds more than that
        folder.rmdir()
