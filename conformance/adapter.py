"""The interface between a framework and the suite."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from conformance.errors import InputError
from conformance.files import cache_folder
from conformance.spec import Batch, Case, State, StepResult
from conformance.spec.needs import CHAINS

__all__ = [
    "CHAINS",
    "Adapter",
    "BadComponent",
    "Checkpoints",
    "InputError",
    "Mode",
    "Ranks",
    "Trainer",
    "Unsupported",
    "cache_folder",
]


class Unsupported(Exception):
    """The framework lacks something that the case needs. The message says what."""


class BadComponent(InputError):
    """A component does not fit what it is swapped in for, in a way that no other case would mend."""


class Trainer(Protocol):
    """A live model and its optimizer. Arrays go in and come out as copies."""

    def set_state(self, state: State) -> None: ...

    def train_step(self, batch: Batch) -> StepResult: ...

    def get_state(self) -> State: ...


@runtime_checkable
class Checkpoints(Protocol):
    """An optional extra of a trainer: the framework's own way to save and load."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


@runtime_checkable
class Ranks(Protocol):
    """An optional extra of a trainer that drives several devices from one process: what each holds."""

    def rank_states(self) -> Sequence[State]: ...

    def rank_results(self) -> Sequence[StepResult]:
        """Of the last step."""
        ...


@dataclass(frozen=True)
class Mode:
    """A way to run the same step.

    Each process of a mode with several finds RANK, LOCAL_RANK, WORLD_SIZE and LOCAL_WORLD_SIZE in its
    environment, and in CONFORMANCE_RENDEZVOUS a folder that they share. Each is given the whole batch.
    Under torchrun the variables are the launcher's, and the ranks are a multiple of `processes`.

    Attributes:
        environment: Variables that are set before the framework loads.
        devices: Globs of the devices that allow it.
        sample: Globs of the cases that `--all` runs in it. With none, it runs only when it is named.
    """

    name: str
    environment: Mapping[str, str] = field(default_factory=dict)
    processes: int = 1
    devices: tuple[str, ...] = ("*",)
    sample: tuple[str, ...] = ("*",)


def _cpu_only(device: str) -> str:
    if device != "cpu":
        raise InputError(f"this backend runs on cpu only, not on {device}")
    return ""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """What an entry point in the group `conformance.adapters` names. Its functions run in a worker.

    Attributes:
        build: Takes a case, a mode and a device, and gives a trainer or raises `Unsupported`.
        supports: Globs of what `build` can translate, as `conformance list cases` names it: "sgd", "sgd.*".
            A case that needs more is unsupported, and the report says what to add for the most cases.
            The default, `CHAINS`, has the classic layers, losses and optimizers, and no graphs.
        packages: Distributions whose versions go into the results, and that declarations can be scoped to.
            With its oldest release, as in "keras>=3.15", an older one is refused before any case runs.
        modes: The first is the default.
        open_device: Prepares the device and says what it is, or raises `InputError` if it is not there.
        gather: Takes this rank's bytes and returns those of all ranks. With it, modes can run under torchrun.
        declarations: A TOML file of conventions and known bugs.
        note: Shown in reports.
        component: The feature, such as "adamw", whose implementation is not the framework's own. Only the
            cases with it run, and what is declared about it does not hold. `swap` sets this.
    """

    name: str
    build: Callable[[Case, str, str], Trainer]
    supports: tuple[str, ...] = CHAINS
    packages: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = (Mode("eager"),)
    open_device: Callable[[str], str] = _cpu_only
    gather: Callable[[bytes], Sequence[bytes]] | None = None
    declarations: Path | None = None
    note: str = ""
    component: str = ""
