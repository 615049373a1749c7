"""Golden steps: recorded once, and compared on every run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from conformance.errors import InputError, printable
from conformance.results.check import CheckResult
from conformance.results.text import some
from conformance.steps.comparing.compare import compare, run_stages
from conformance.steps.comparing.pairing import pair
from conformance.steps.comparing.update import follows_own_settings
from conformance.steps.draft import Draft
from conformance.steps.golden.start import start_from
from conformance.steps.recording.recorder import Recorder, record
from conformance.steps.recording.stored import MANIFEST, Recording, open_recording
from conformance.steps.recording.writer import copy_recording
from conformance.tensors.name_map import MapLike, NameMap, open_map


class Golden:
    """Called as `record` is, without the folder, and with `compare`'s map."""

    def __init__(self, test_file: Path, test_name: str, scratch: Path, *, update: bool) -> None:
        self.folder = test_file.parent / "golden" / test_file.stem / _folder_name(test_name)
        self._scratch, self._update = scratch, update
        self._used = self._is_due = False

    @contextmanager
    def __call__(
        self, model: object = None, optimizer: object = None, *, map: MapLike | None = None, **options: Any
    ) -> Iterator[Recorder]:
        __tracebackhide__ = True
        if self._used:
            raise InputError("a test has one golden recording; parametrize it for more")
        self._used = True
        tables: list[str] = []
        if not self._update:
            if not (self.folder / MANIFEST).exists():
                raise AssertionError(
                    f"no golden steps in {self.folder}; record them with --conformance-update"
                )
            trees = options.get("params"), options.get("buffers")
            tables = start_from(open_recording(self.folder), open_map(map), model, optimizer, *trees)
        with record(self._scratch, model, optimizer, **options) as run:
            yield run
        if self._update:
            if not (verdict := _against_itself(open_recording(self._scratch))):
                raise AssertionError(
                    f"not stored, as no later run could pass against these steps:\n{verdict}"
                )
            self._is_due = True
        elif not (verdict := compare(self.folder, self._scratch, map=map)):
            hints = [f"if {some(tables)} is random, draw it from a generator of its own"] if tables else []
            hints.append("if the change is meant, rerun with --conformance-update")
            raise AssertionError("\n  ".join([str(verdict), *(printable(hint) for hint in hints)]))

    def finish(self) -> None:
        """For when the whole test has passed."""
        if not self._used and (self.folder / MANIFEST).exists():
            raise AssertionError(f"the test never took the golden steps in {self.folder}")
        if self._is_due:
            copy_recording(self._scratch, self.folder)


@np.errstate(all="ignore")
def _against_itself(recording: Recording) -> CheckResult:
    draft = Draft()
    if not recording.steps[0].is_stated:  # a later run with other bits will need those that were read
        follows_own_settings(recording, "reference", draft)
    return run_stages(recording, recording, pair(recording, recording, NameMap()), draft)


def _folder_name(test_name: str) -> str:
    """Legal on every system, and distinct for distinct tests."""
    return re.sub(r"[^\w.\-\[\]]", lambda match: f"%{ord(match[0]):02X}", test_name)
