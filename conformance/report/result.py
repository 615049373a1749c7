"""Results, and the run that they came from."""

from dataclasses import dataclass

from msgspec import Struct

from conformance.report.sketch import FirstStep
from conformance.spec.finding import Finding, Status

FORMAT = 1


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


@dataclass(frozen=True)
class Outcome:
    run: Run
    results: list[Result]

    @property
    def interrupted(self) -> bool:
        return len(self.results) < self.run.planned or len(self.run.shards_present) < self.run.shards
