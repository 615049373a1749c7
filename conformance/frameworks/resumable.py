"""A user's training, in the form that `verify_resume` runs it: from their functions, or from a trainer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol

START, MID_EPOCH, EPOCH_END = "step 0", "mid-epoch", "epoch end"


class Place(NamedTuple):
    """Where in the training a checkpoint is taken."""

    step: int  # the number of steps before it
    kind: str = ""

    def __str__(self) -> str:
        return f"step {self.step}" + (f", {self.kind}" if self.step and self.kind else "")


class Checkpoint(NamedTuple):
    step: int
    path: Path


class Witness(Protocol):
    """A trainer keeps the control flow to itself, and tells this where it is."""

    done: int  # the number of steps so far

    def may_save(self, step: int, save: Callable[[Path], object]) -> None: ...

    def begins(self) -> None:
        """A step is about to compute. Any load is complete."""

    def ends(self, output: object, batches: object = None) -> bool:
        """Says whether to take another step."""


class View(NamedTuple):
    """The parts of a run that are its state."""

    parts: object
    is_outside: Callable[[object], bool] = lambda _: False  # of what they refer to
    machinery: Collection[str] = ()  # names of attributes that a library puts on the user's objects


@dataclass(frozen=True)
class Resumable:
    build: Callable[[], Any]
    train: Callable[[Any, Checkpoint | None, Witness], None]  # from the start, or from the checkpoint
    places: Sequence[Place]
    view: Callable[[Any], View] = View
    is_trainer: bool = False  # every run is a copy of one, and is complete only once it trains
    remedies: Mapping[str, str] = field(default_factory=dict)  # by a pattern of the diagnosis
    settings: Mapping[str, str] = field(default_factory=dict)  # likewise: those that are known to cause it
    untested: tuple[str, ...] = ()


def from_functions(
    build: Callable[[], Any],
    step: Callable[[Any, int], object],
    save: Callable[[Any, Path], object],
    load: Callable[[Any, Path], object],
    steps: int,
) -> Resumable:
    def train(run: Any, checkpoint: Checkpoint | None, witness: Witness) -> None:
        if checkpoint:
            load(run, checkpoint.path)
        for index in count(witness.done):
            witness.may_save(index, partial(save, run))
            witness.begins()
            if not witness.ends(step(run, index)):
                return

    return Resumable(build, train, [Place(steps), Place(0, START)])


def shortened(steps: int, epoch: int | None) -> int | None:
    """The length to cut a long epoch to, so that the steps after the first checkpoint cross its end."""
    return 2 * steps - 1 if epoch and epoch > 4 * steps else None


def places_in(steps: int, epoch: int | None) -> list[Place]:
    """`epoch` is its number of steps, if a second epoch follows."""
    # The second epoch has another order than the first, which a resume has to find again.
    numbers = dict.fromkeys([steps, epoch, epoch + 1] if epoch else [steps])
    places = [Place(n, EPOCH_END if epoch and n % epoch == 0 else MID_EPOCH) for n in numbers]
    return [*places, Place(0, START)]
