"""A run of the suite on one backend and device, and its results."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone

from msgspec import Struct

from conformance.results.case import CaseResult, Task
from conformance.results.guide import Guide

FORMAT = 1


class FuzzFinding(Struct, frozen=True, kw_only=True):
    """Draws that go wrong for one cause."""

    name: str  # of its folder
    cause: str
    draws: tuple[str, ...]
    remarks: tuple[str, ...]
    rerun: str  # of the smallest case
    script: str  # shows it with the framework alone; empty if there is none


class Fuzzed(Struct, frozen=True):
    """A campaign of the fuzzer. Its findings are stored when it ends."""

    seed: int
    findings: tuple[FuzzFinding, ...] = ()


class Run(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    backend: str
    device: str
    not_run: str = ""  # why, for a backend that did not run at all
    unavailable: bool = False  # it cannot run on this machine, so not running it was no mishap
    note: str = ""
    versions: dict[str, str] = {}
    hardware: str = ""
    references: str = ""  # a digest of the manifest
    started: str = ""
    planned: int = 0  # with fewer results than this, the run was interrupted
    selection: str = ""  # a digest of the cases and modes of all shards together
    shards: int = 1  # how many the run was split into
    shards_present: tuple[int, ...] = (1,)  # counted from 1; `planned` is of these
    cases: str = ""  # the name of the user's file of cases; empty for the shared ones
    cases_place: str = ""  # a digest of the way from the results to that file, since names repeat
    code: str = ""  # a digest of the source and the declarations that gave the results
    asked_for: tuple[str, ...] = ()  # the modes that have to show something
    unfinished: bool = False  # of a run that plans no number of results, such as a campaign of the fuzzer
    campaign: Fuzzed | None = None
    guide: Guide | None = None  # a released run has none


@dataclass(frozen=True)
class RunResults:
    run: Run
    results: list[CaseResult]
    older: list["RunResults"] = field(default_factory=list)  # what it did not redo of earlier runs
    undone: list[Task] = field(default_factory=list)  # what it planned, over all shards, and has no result of

    @property
    def with_older(self) -> list[CaseResult]:
        return [result for each in (self, *self.older) for result in each.results]

    @property
    def interrupted(self) -> bool:
        run = self.run
        return run.unfinished or len(self.results) < run.planned or len(run.shards_present) < run.shards


def start_of(run: Run) -> datetime | None:
    try:
        time = datetime.fromisoformat(run.started.replace("Z", "+00:00"))
        return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        return None


def why_apart(one: Run, other: Run) -> str:
    """What keeps two shards from being parts of one run. Machines may differ; nothing else may."""
    first, second = start_of(one), start_of(other)
    same = {
        "another backend": (one.backend, one.device) == (other.backend, other.device),
        "other versions": one.versions == other.versions,
        "other code or declarations": one.code == other.code,
        "other references": one.references == other.references,
        "another selection": (one.selection, one.shards) == (other.selection, other.shards),
        # A framework that is built from source changes without changing its version.
        "a start that is a day or more away": first and second and abs(first - second) < timedelta(days=1),
    }
    return next((difference for difference, holds in same.items() if not holds), "")
