"""Results, and the run that they came from."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone

from msgspec import Struct

from conformance.report.sketch import FirstStep
from conformance.spec.finding import Finding, Status

Task = tuple[str, str, int]  # a case, a mode and a seed

FORMAT = 1
MOST_FAILURES = 50  # that a result lists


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
    contract: tuple[str, ...] = ()  # what is wrong with the adapter, as distinct from the framework
    lacks: tuple[str, ...] = ()  # the features that an unsupported case would need, if the adapter says
    first_step: FirstStep | None = None  # for comparing runs with each other; none on fresh seeds
    kept_from: str = ""  # in a report: when its run started, if that was not the latest in its folder

    @property
    def task(self) -> Task:
        return self.case, self.mode, self.seed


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


@dataclass(frozen=True)
class Outcome:
    run: Run
    results: list[Result]
    older: list["Outcome"] = field(default_factory=list)  # what it did not redo of earlier runs

    @property
    def with_older(self) -> list[Result]:
        return [result for outcome in (self, *self.older) for result in outcome.results]

    @property
    def interrupted(self) -> bool:
        return len(self.results) < self.run.planned or len(self.run.shards_present) < self.run.shards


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
