"""A user's training, in the form that `verify_step` runs it: from their own functions, or from a trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

BATCHES = 3  # the most that are taken from the user's data

Report = Callable[[object], bool]  # takes a finished step's loss, and says whether to take another step


@dataclass(frozen=True)
class Loop:
    """A trainer keeps the control flow to itself, so the unit is a training, not a step."""

    build: Callable[[], Any]  # a new run, which shares nothing that training changes with any other
    train: Callable[[Any, Iterator[Any], Report], None]  # one optimizer step for each of endless batches
    batches: Sequence[Any]  # each for one optimizer step
    settings: Mapping[str, Any] = field(default_factory=dict)  # as for `record`


def stepping(step: Callable[[Any, Any], object]) -> Callable[[Any, Iterator[Any], Report], None]:
    def train(run: Any, batches: Iterator[Any], report: Report) -> None:
        while report(step(run, next(batches))):
            pass

    return train


def loss_in(returned: Any) -> Any:
    """Of what a step returned."""
    return returned.get("loss") if isinstance(returned, Mapping) else getattr(returned, "loss", returned)
