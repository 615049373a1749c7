"""Golden steps: recorded once, and compared on every run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from conformance.comparing.engine import compare
from conformance.errors import InputError
from conformance.recording.recorder import Run, record
from conformance.recording.stored import MANIFEST, copy_recording, open_recording


class Golden:
    """Called as `record` is, without the folder."""

    def __init__(self, test_file: Path, test_name: str, scratch: Path, *, update: bool) -> None:
        self.folder = test_file.parent / "golden" / test_file.stem / _folder_name(test_name)
        self._scratch, self._update = scratch, update
        self._used = False

    @contextmanager
    def __call__(self, *arguments: Any, **options: Any) -> Iterator[Run]:
        __tracebackhide__ = True
        if self._used:
            raise InputError("a test has one golden recording; parametrize it for more")
        self._used = True
        if not (self._update or (self.folder / MANIFEST).exists()):
            raise AssertionError(f"no golden steps in {self.folder}; record them with --conformance-update")
        with record(self._scratch, *arguments, **options) as run:
            yield run
        if self._update:  # only now, so that a test that breaks leaves the old ones
            copy_recording(self._scratch, self.folder)
        elif not (verdict := compare(self.folder, self._scratch)):
            raise AssertionError(f"{verdict}\n  if the change is meant, rerun with --conformance-update")
        elif len(open_recording(self.folder).steps) != len(open_recording(self._scratch).steps):
            raise AssertionError(
                f"{self.folder} has another number of steps; rerun with --conformance-update"
            )


def _folder_name(test_name: str) -> str:
    """Legal on every system, and distinct for distinct tests."""
    return re.sub(r"[^\w.\-\[\]]", lambda match: f"%{ord(match[0]):02X}", test_name)
