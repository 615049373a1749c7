"""Results, and the folder that one run keeps them in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from conformance.errors import InputError
from conformance.spec.finding import Finding, Status

FORMAT = 1
_RUN, _RESULTS = "run.json", "results.jsonl"

T = TypeVar("T")


class Result(Struct, frozen=True, kw_only=True):
    """One case on one backend, device and mode."""

    case: str
    backend: str
    device: str
    mode: str
    status: Status
    stage: str | None = None  # the first that failed
    diagnosis: tuple[str, ...] = ()  # the causes that fit; empty for a failure with no known cause
    message: str = ""  # why it is unsupported, inconclusive or an error
    seed: int = 0
    stages: dict[str, Finding] = {}  # the worst finding of each
    failures: tuple[Finding, ...] = ()
    conventions: tuple[str, ...] = ()
    known_bugs: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()  # declarations that this run contradicts
    witnesses: tuple[str, ...] = ()  # of the stored reference
    left_out: tuple[str, ...] = ()  # of the reference stage
    evidence: str = ""  # that the mode was engaged
    rerun: str = ""


class Run(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    backend: str
    device: str
    not_run: str = ""  # why, for a backend that could not run at all
    note: str = ""
    versions: dict[str, str] = {}
    hardware: str = ""
    references: str = ""  # a digest of the manifest
    started: str = ""
    planned: int = 0  # with fewer results than this, the run was interrupted


@dataclass(frozen=True)
class Outcome:
    run: Run
    results: list[Result]

    @property
    def interrupted(self) -> bool:
        return len(self.results) < self.run.planned


class ResultWriter:
    """Replaces a folder's earlier results. Each result is on disk as soon as it is added."""

    def __init__(self, root: Path, run: Run) -> None:
        self.folder = root / f"{run.backend}-{run.device.replace(':', '')}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # In this order, so that old results are never found under a new run's description.
            (self.folder / _RESULTS).write_bytes(b"")
            draft = self.folder / f"{_RUN}.part"
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(run)))
            draft.replace(self.folder / _RUN)
        except OSError as error:
            raise self._unwritable(error) from None

    def add(self, result: Result) -> None:
        try:
            with (self.folder / _RESULTS).open("ab") as file:
                file.write(msgspec.json.encode(result) + b"\n")
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"cannot write results to {self.folder}: {error.strerror}")


class _Versioned(Struct):
    format: int


def read_outcomes(roots: Sequence[Path]) -> list[Outcome]:
    return [_read(path) for path in dict.fromkeys(_run_files(roots))]


def _run_files(roots: Sequence[Path]) -> Iterator[Path]:
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root}: no such folder")
        found = sorted(root.resolve().rglob(_RUN))
        if not found:
            raise InputError(f"{root}: no results here; `conformance run BACKEND --out {root}` writes some")
        yield from found


def _read(path: Path) -> Outcome:
    text, lines = path.read_bytes(), path.with_name(_RESULTS)
    if (version := _decode(text, _Versioned, path).format) > FORMAT:
        raise InputError(f"{path}: format {version} is newer than this release reads ({FORMAT}); upgrade")
    # What follows the last newline is a line that a killed run did not finish.
    whole = lines.read_bytes().split(b"\n")[:-1] if lines.exists() else []
    results = [_decode(line, Result, f"{lines}, line {number}") for number, line in enumerate(whole, start=1)]
    return Outcome(_decode(text, Run, path), results)


def _decode(text: bytes, schema: type[T], where: object) -> T:
    try:
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{where}: damaged: {error}") from None
