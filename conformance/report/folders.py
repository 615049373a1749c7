"""Reads folders of results: joins the shards of a split run, and adds what earlier runs left."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path, PureWindowsPath
from typing import NoReturn, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from conformance.errors import InputError
from conformance.report.paths import shareable, without_paths
from conformance.results.case import CaseResult, Task
from conformance.results.run import FORMAT, Run, RunResults, why_apart

RUN, RESULTS, PLAN = "run.json", "results.jsonl", "plan.json"
NOT_RUN = "not-run.json"  # left beside a run by a later session that could not begin its own
SHARD, EARLIER = re.compile(r"shard-\d+-of-(\d+)"), re.compile(r"earlier-(\d+)")
# In released results, only `rerun` names the file.
_CASES_OPTION = re.compile(r" --cases (?:'([^']+)'|(\S+))")

T = TypeVar("T")
_Runs = dict[Path, RunResults]  # by folder


class _Versioned(Struct):
    format: int


def read_runs(roots: Sequence[Path]) -> list[RunResults]:
    current, earlier = _runs_under(roots)
    groups: list[_Runs] = []
    for folder, stored in current.items():
        if group := next((group for group in groups if _completes(group, stored.run)), None):
            group[folder] = stored
        else:
            groups.append({folder: stored})
    kept: dict[Path, list[RunResults]] = defaultdict(list)
    for folder, left in _not_redone(current, earlier).items():
        beside = (place for place in current if _home(place) == _home(folder))
        kept[max(beside, key=lambda place: current[place].run.started)].append(left)
    return [_joined(group, [left for folder in group for left in kept[folder]]) for group in groups]


def wholly_redone(home: Path) -> set[Path]:
    """The folders of earlier runs that have no result left to show, and nothing left undone."""
    current, earlier = _runs_under([home])
    return earlier.keys() - _not_redone(current, earlier).keys() - current.keys()


def _home(folder: Path) -> Path:
    """The folder of a backend and device."""
    return folder.parent if SHARD.fullmatch(folder.name) or EARLIER.fullmatch(folder.name) else folder


def _runs_under(roots: Sequence[Path]) -> tuple[_Runs, _Runs]:
    """The latest runs, and those before them, the newest first."""
    found = {folder: _read(folder) for folder in dict.fromkeys(_result_folders(roots))}
    numbers = {folder: int(named[1]) for folder in found if (named := EARLIER.fullmatch(folder.name))}
    homes = {_home(folder) for folder in found.keys() - numbers.keys()}
    replaced = sorted((folder for folder in numbers if _home(folder) in homes), key=lambda f: -numbers[f])
    current = {folder: found[folder] for folder in found if folder not in replaced}
    stopped = {
        folder: RunResults(_run(folder / NOT_RUN), []) for folder in current if (folder / NOT_RUN).exists()
    }
    return current | stopped, {folder: found[folder] for folder in (*stopped, *replaced)}


def _not_redone(current: _Runs, earlier: _Runs) -> _Runs:
    """What is left of each earlier run, which has planned that and whatever nobody has done since."""
    runs, kept = [*current.items(), *earlier.items()], {}  # the newest first
    owed: set[object] = set()  # each is counted once, though every shard has planned it
    for age, (folder, stored) in enumerate(earlier.items(), start=len(current)):
        run = stored.run
        alike = {
            other_age: other
            for other_age, (place, other) in enumerate(runs)
            if _home(place) == _home(folder) and _same_cases(run, other.run)
        }
        redone = _tasks(other for other_age, other in alike.items() if other_age < age)
        left = [replace(r, kept_from=run.started or "?") for r in stored.results if r.task not in redone]
        if plan := _plan(folder):
            shards = (other for other in alike.values() if run.shards > 1 and not why_apart(run, other.run))
            done = redone | _tasks([stored, *shards])
            undone = {(_home(folder), run.cases_place, task) for task in plan if task not in done}
            missing, owed = len(undone - owed), owed | undone
        else:
            missing = run.planned - len(stored.results) if left else 0
        if left or missing:
            kept[folder] = RunResults(replace(run, planned=len(left) + missing), left)
    return kept


def _same_cases(one: Run, other: Run) -> bool:
    places = {one.cases_place, other.cases_place} - {""}  # a released run has none
    return one.cases == other.cases and len(places) < 2


def _tasks(runs: Iterable[RunResults]) -> set[Task]:
    return {result.task for each in runs for result in each.results}


def _plan(folder: Path) -> list[Task]:
    path = folder / PLAN
    return _decode(_content(path), list[Task], path) if path.exists() else []


def _completes(group: _Runs, run: Run) -> bool:
    """Whether this is another shard of the same run."""
    return run.shards > 1 and all(
        run.shards_present != other.run.shards_present and not why_apart(run, other.run)
        for other in group.values()
    )


def _joined(group: _Runs, older: list[RunResults]) -> RunResults:
    shards = sorted(group.values(), key=lambda shard: shard.run.shards_present)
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
    done = _tasks([*shards, *older])
    undone = [task for task in _plan(min(group)) if task not in done]  # each shard has the whole plan
    return RunResults(run, [result for turn in dealt for result in turn if result], older, undone)


def _result_folders(roots: Sequence[Path]) -> Iterator[Path]:
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{root}: {'not a folder' if root.exists() else 'no such folder'}")
        found = sorted(_result_folders_under(root))
        if not found:
            raise InputError(f"{root}: no results here; `conformance run BACKEND --out {root}` writes some")
        yield from found


def _result_folders_under(root: Path) -> Iterator[Path]:
    """Unlike a glob, this passes over no run that is behind a link or in a folder that cannot be read."""
    seen: set[Path] = set()
    for folder, inner, files in os.walk(root, onerror=_unreadable, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            inner.clear()
        elif RUN in files:
            yield real
        elif RESULTS in files:
            raise InputError(
                f"{Path(folder, RESULTS)}: no {RUN} beside it says what ran; restore that, or move this away"
            )
        seen.add(real)


def _unreadable(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: {error.strerror}") from None


def _read(folder: Path) -> RunResults:
    run, lines = _run(folder / RUN), folder / RESULTS
    # What follows the last newline is a line that a killed run did not finish.
    whole = (_content(lines) if lines.exists() else b"").split(b"\n")[:-1]
    results = [
        _decode(line, CaseResult, f"{lines}, line {number}") for number, line in enumerate(whole, start=1)
    ]
    if results and not run.cases and (own := _CASES_OPTION.search(results[0].rerun)):
        run = replace(run, cases=PureWindowsPath(own[1] or own[2]).name)  # this class splits at either slash
    return RunResults(run, list(map(shareable, results)))


def _run(path: Path) -> Run:
    text = _content(path)
    if (version := _decode(text, _Versioned, path).format) > FORMAT:
        raise InputError(f"{path}: format {version} is newer than this release reads ({FORMAT}); upgrade")
    run = _decode(text, Run, path)
    return replace(run, not_run=without_paths(run.not_run))


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        _unreadable(error)


def _decode(text: bytes, schema: type[T], where: object) -> T:
    try:
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{where}: damaged: {error}") from None
