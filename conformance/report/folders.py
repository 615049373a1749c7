"""Reads folders of results, and makes the shards of a split run one again."""

import os
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from conformance.errors import InputError
from conformance.report.result import FORMAT, Outcome, Result, Run

RUN, RESULTS = "run.json", "results.jsonl"

T = TypeVar("T")


class _Versioned(Struct):
    format: int


def read_outcomes(roots: Sequence[Path]) -> list[Outcome]:
    groups: list[list[Outcome]] = []
    for outcome in map(_read, dict.fromkeys(_run_files(roots))):
        if group := next((group for group in groups if _completes(group, outcome.run)), None):
            group.append(outcome)
        else:
            groups.append([outcome])
    return [_joined(group) for group in groups]


def _completes(group: Sequence[Outcome], run: Run) -> bool:
    """Whether this is another shard of the same run. Machines may differ; nothing else may."""

    def identity(run: Run) -> object:
        return run.backend, run.device, run.versions, run.references, run.selection, run.shards

    return identity(run) == identity(group[0].run) and all(
        run.shards_present != outcome.run.shards_present for outcome in group
    )


def _joined(shards: Sequence[Outcome]) -> Outcome:
    shards = sorted(shards, key=lambda shard: shard.run.shards_present)
    runs = [shard.run for shard in shards]
    run = replace(
        runs[0],
        hardware="; ".join(dict.fromkeys(run.hardware for run in runs)),
        started=min(run.started for run in runs),
        planned=sum(run.planned for run in runs),
        shards_present=tuple(number for run in runs for number in run.shards_present),
    )
    if len(run.shards_present) == run.shards:
        run = replace(run, shards=1, shards_present=(1,))
    dealt = zip_longest(*(shard.results for shard in shards))  # they were dealt out in turn
    return Outcome(run, [result for turn in dealt for result in turn if result])


def _run_files(roots: Sequence[Path]) -> Iterator[Path]:
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root}: {'not a folder' if root.exists() else 'no such folder'}")
        found = sorted(_run_files_under(root))
        if not found:
            raise InputError(f"{root}: no results here; `conformance run BACKEND --out {root}` writes some")
        yield from found


def _run_files_under(root: Path) -> Iterator[Path]:
    """Unlike a glob, this passes over no run that is behind a link or in a folder that cannot be read."""
    seen: set[Path] = set()
    for folder, inner, files in os.walk(root, onerror=_unreadable, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            inner.clear()
        elif RUN in files:
            yield real / RUN
        seen.add(real)


def _unreadable(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: {error.strerror}") from None


def _read(path: Path) -> Outcome:
    lines = path.with_name(RESULTS)
    try:
        text, written = path.read_bytes(), lines.read_bytes() if lines.exists() else b""
    except OSError as error:
        _unreadable(error)
    if (version := _decode(text, _Versioned, path).format) > FORMAT:
        raise InputError(f"{path}: format {version} is newer than this release reads ({FORMAT}); upgrade")
    # What follows the last newline is a line that a killed run did not finish.
    whole = written.split(b"\n")[:-1]
    results = [_decode(line, Result, f"{lines}, line {number}") for number, line in enumerate(whole, start=1)]
    return Outcome(_decode(text, Run, path), results)


def _decode(text: bytes, schema: type[T], where: object) -> T:
    try:
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{where}: damaged: {error}") from None
