"""What the checks of a step ask of a framework, and how the user's own objects are spared meanwhile."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.history import History, Witness
from conformance.frameworks.loop import Loop
from conformance.frameworks.rollback import iterators_of, rolled_back
from conformance.frameworks.trial import Call, Outcome, Param, Trial
from conformance.tensors.arrays import is_instance

T = TypeVar("T")


class Lent:
    """The user's `build` and `step`, and all that they reach."""

    def __init__(self, own: Sequence[object]) -> None:
        for name in (name for function in own[1:] for name in iterators_of(function)):
            raise InputError(f"step would use up the iterator {name!r}; put what it draws in the batches")
        self._own, self.seeds = own, random_state.get_states()
        with rolled_back(*own[1:]) as reached:
            tensors = [each for each in reached if is_instance(each, "torch", "Tensor")]
        self._undos = [undo for each in tensors for undo in frameworks.torch.memory.undos_of_state(each)]

    @contextmanager
    def sparing(self) -> Iterator[None]:
        """Afterwards all is as it was."""
        with ExitStack() as stack:
            for undo in self._undos:
                stack.callback(undo)
            stack.enter_context(rolled_back(*self._own))
            yield


class Runner(ABC):
    """The defaults are those of one process."""

    compiler: str
    is_functional = False  # the step computes new state, and has to store it
    rank_count, is_first_rank = 1, True

    def __init__(self, loop: Loop, lent: Lent) -> None:
        self.loop, self.lent = loop, lent
        self.params: dict[str, Param] = {}
        self.modules: list[str] = []  # the other names that may be declared
        self.surrogates: list[str] = []  # that a library means to be
        self.room = 0  # float64 elements that fit in memory

    @property
    def size(self) -> int:
        """Elements, of all parameters."""
        return sum(each.size for each in self.params.values())

    @abstractmethod
    def meet(self, run: object, twin: object, shared: set[int]) -> None:
        """Notes what a run is made of. `shared` are the ids of what it is known to share with its twin."""

    @abstractmethod
    def declare(self, surrogates: Sequence[str], scale: float) -> None:
        """`scale` is that of the loss, in a step that has no scaler."""

    @abstractmethod
    def run(self, trial: Trial) -> Outcome: ...

    @abstractmethod
    def train(
        self, witness: Witness, steps: int, norm: float | None = None, *, plain: bool = False
    ) -> History:
        """Real steps. The gradients are scaled to `norm`, and `plain` leaves out special kernels."""

    @abstractmethod
    def back_off(self) -> None:
        """Lowers the loss scale of later trials."""

    def suspects(self, trial: Trial, error: float) -> list[Call] | None:
        """The calls that explain this error of a shift's slope; None if they have to be found by halving."""
        return None

    def gathered(self, value: T) -> list[T]:
        """Each rank's."""
        return [value]

    def close(self) -> None:  # noqa: B027
        """Undoes what the trials have left in the framework's caches."""
