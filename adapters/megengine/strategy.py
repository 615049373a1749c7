"""What a mode can change about the training loop. As it stands, it is the mode `eager`."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Strategy:
    shard: tuple[int, int] = (0, 1)  # this rank, and the number of ranks
    replays = False  # what it compiles is recorded by the first call, and replayed by later ones

    def callbacks(self) -> list[Callable[..., Any]]:
        """For GradManager to run on each parameter's gradient."""
        return []

    def compile(self, function: Function) -> Function:
        return function

    def evidence(self) -> tuple[bool, str]:
        """Whether the mode was engaged in the step just taken, and how that shows."""
        return True, ""
