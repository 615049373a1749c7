"""Builds a JAX user's run as often as a check needs it, and keeps the graphs of its steps."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from itertools import cycle, islice, takewhile
from typing import Any

import jax
import numpy as np

from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.batches import rebuilt
from conformance.frameworks.jax.replay import arrays
from conformance.frameworks.jax.state import made_own, state_of, take
from conformance.frameworks.jax.taken import Taken
from conformance.frameworks.loop import BATCHES, Loop
from conformance.frameworks.running import Lent
from conformance.frameworks.trial import CannotRun, Path, Trial
from conformance.tensors.tensor import Array

_MOST_STEPS = 66  # for an optimizer that gathers gradients over many


class Tapes:
    def __init__(self, loop: Loop, lent: Lent, skipped: int = 0) -> None:
        """`skipped` steps are taken before any that is looked at, for a loss scale to come down."""
        self._loop, self._lent, self.skipped = loop, lent, skipped
        self._prefix = ""
        self._kept: dict[tuple[int, int, bool], Taken] = {}
        self.compiled()  # so that the step's own errors come as the user knows them
        try:
            (first,) = self._taped(Trial(), lambda _: True)
        except CannotRun as obstacle:
            raise InputError(f"the step cannot be followed: {obstacle}") from obstacle
        if not first.gradients:
            raise InputError(
                "step takes no gradient of an array in the run; keep the parameters in the dict that "
                "build() returns, and pass them to jax.grad or jax.value_and_grad as they are"
            )
        self._prefix = _common_prefix(first.gradients, first.before)

    @cached_property
    def training(self) -> list[Taken]:
        def is_enough(steps: list[Taken]) -> bool:
            is_waiting = steps[0].is_gathering and len(steps) < _MOST_STEPS
            return len(steps) >= BATCHES and (not is_waiting or any(map(_moves, steps[:-1])))

        steps = self._taped(Trial(), is_enough)
        for name in (name for each in steps for name in each.gradients if name not in steps[0].before):
            raise InputError(f"{name} is trained, but build() does not give it as an array")
        return steps

    def taken(self, trial: Trial) -> Taken:
        key, is_special = (trial.batch, trial.after, trial.dropout), trial.anew or trial.edits
        if not (is_special or trial.batch) and trial.dropout:
            return self.training[trial.after]
        if key in self._kept and not is_special:
            return self._kept[key]
        try:
            *_, taken = self._taped(trial, lambda steps: len(steps) > trial.after)
            if not taken.gradients:
                raise CannotRun("the step takes no gradient on this batch")
        except Exception as error:
            raise CannotRun(str(error).strip().partition("\n")[0] or type(error).__name__) from error
        return taken if is_special else self._kept.setdefault(key, taken)

    def compiled(self) -> dict[str, jax.Array]:
        """The state after the first step, as the user takes it."""
        with self._lent.sparing():
            self._step(run := self._built(0), _copy(self._loop.batches[0], {}))
            return self._state(run)

    def _taped(self, trial: Trial, is_enough: Callable[[list[Taken]], bool]) -> list[Taken]:
        """Successive steps of a new run."""
        steps: list[Taken] = []
        with self._lent.sparing():
            run, batches = self._built(trial.batch), islice(cycle(self._loop.batches), trial.batch, None)
            while not (steps and is_enough(steps)):
                step = partial(self._step, run, _copy(next(batches), trial.edits))
                steps.append(take(partial(self._state, run), step, still=not trial.dropout))
        return steps

    def _built(self, batch: int) -> Any:
        random_state.set_states(self._lent.seeds)
        run = made_own(self._loop.build())
        for _ in range(self.skipped):
            self._step(run, _copy(self._loop.batches[batch], {}))
        return run

    def _step(self, run: object, batch: object) -> object:
        returned = []

        def report(loss: object) -> bool:
            returned.append(loss)
            return False

        self._loop.train(run, iter([batch]), report)
        return returned[0]

    def _state(self, run: object) -> dict[str, jax.Array]:
        return {name.removeprefix(self._prefix): array for name, array in state_of(run).items()}


def _common_prefix(params: Iterable[str], state: Mapping[str, object]) -> str:
    """As "state.params.", which says nothing. It stays where names would clash without it."""
    levels = map(set, zip(*(name.split(".")[:-1] for name in params), strict=False))
    first, *rest = [keys.pop() for keys in takewhile(lambda keys: len(keys) == 1, levels)] or [""]
    prefix = "".join(f"{key}." for key in (first, *takewhile("params".__eq__, rest)) if key)
    return prefix if len({name.removeprefix(prefix) for name in state}) == len(state) else ""


def _moves(taken: Taken) -> bool:
    values = arrays(taken.halted)
    return any((values[new] != old.value).any() for new, old in taken.halted.items())


def _copy(batch: object, edits: Mapping[Path, Array]) -> object:
    """A step may write into its batch, or donate it."""

    def copied(path: Path, value: Any) -> Any:
        if isinstance(value, jax.Array):
            own = edits[path].astype(value.dtype) if path in edits else value
            return jax.device_put(own, value.sharding if value.committed else None, may_alias=False)
        if isinstance(value, list | tuple):
            return type(value)(edits[path]) if path in edits else value[:]
        return edits.get(path, value).copy() if isinstance(value, np.ndarray) else value

    return rebuilt(batch, copied)
