"""Answers the checks of a JAX step. It is taped once for each batch, and a trial replays that graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from itertools import cycle, islice, repeat, takewhile
from typing import Any

import jax
import numpy as np

from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.batches import rebuilt
from conformance.frameworks.history import Event, History, Witness
from conformance.frameworks.jax import carried
from conformance.frameworks.jax.finite import first_not_finite, is_finite
from conformance.frameworks.jax.gradients import transformations_around
from conformance.frameworks.jax.graph import Node, Source, ancestors, line_of
from conformance.frameworks.jax.kernels import Replaying
from conformance.frameworks.jax.noise import Noise
from conformance.frameworks.jax.replay import arrays, replay
from conformance.frameworks.jax.slopes import Moved
from conformance.frameworks.jax.state import made_own, state_of, take
from conformance.frameworks.jax.survey import passes_of, survey_of, tapped, taps_of
from conformance.frameworks.jax.taken import Taken
from conformance.frameworks.jax.updates import Updating
from conformance.frameworks.room import free_bytes
from conformance.frameworks.running import Runner
from conformance.frameworks.trial import Call, CannotRun, Objective, Outcome, Param, Path, Trial
from conformance.tensors.arrays import real_tensor
from conformance.tensors.tensor import Array, Tensors
from conformance.tensors.values import norm

_STEPS, _MOST_STEPS = 3, 66  # the second for an optimizer that gathers gradients over many
_SKIPS = 4  # steps that are given to a loss scale to come down


class JaxRunner(Runner):
    compiler, is_functional = "jit", True

    def meet(self, run: object, twin: object, shared: set[int]) -> None:
        self.room = free_bytes() // 8
        self._declared: Sequence[str] = ()
        self._skipped, self._prefix = 0, ""
        self._tapes: dict[tuple[int, int, bool], Taken] = {}
        self._natively()  # so that the step's own errors come as the user knows them
        try:
            (first,) = self._taped(0, lambda _: True)
        except CannotRun as obstacle:
            raise InputError(f"the step cannot be followed: {obstacle}") from obstacle
        if not first.gradients:
            raise InputError(
                "step takes no gradient of an array in the run; keep the parameters in the dict that "
                "build() returns, and pass them to jax.grad or jax.value_and_grad as they are"
            )
        self._prefix = _common_prefix(list(first.gradients), first.before)
        trained = {name for each in self._training for name in each.trained}
        gradients = {name: x for each in self._training for name, x in each.gradients.items()}
        shapes = {name: each.single(each.param.value).shape for name, each in gradients.items()}
        self.params = {
            name: Param(math.prod(x), len(x), name in trained, True, "") for name, x in shapes.items()
        }
        self.modules = list(first.before)

    def declare(self, surrogates: Sequence[str], scale: float) -> None:
        self._declared = surrogates

    def back_off(self) -> None:
        self._skipped += _SKIPS
        self._tapes.clear()
        del self._training

    def run(self, trial: Trial) -> Outcome:
        taken = self._taken(trial)
        if trial.debugged:
            raise CannotRun(first_not_finite(taken))
        outcome = Outcome(passes=passes_of(taken), devices=taken.devices)
        places = {} if trial.dropout else tapped(taken)
        also = [*places, *(x for node in list(places)[:1] for x in node.inputs)]
        if trial.wide and (trial.shaken or trial.shift):
            moved = Moved(taken, trial, partial(self._is_declared, held=outcome.held))
            values = moved.values(also)
            outcome.slopes.update((slopes := moved.slopes(values)).items())
            outcome.blur = moved.blur(slopes) if trial.shift else 0.0
        else:
            state = taken.changed if trial.dropout else {}
            hook = Replaying(outcome.kernels, set(taken.forward)) if trial.replayed else None
            hook = Noise(trial.noise) if trial.noise is not None else hook  # type: ignore[assignment]
            instead = {} if trial.dropout else taken.halted
            values = replay(
                [*taken.results, *also, *state.values()], wide=trial.wide, hook=hook, instead=instead
            )
            outcome.buffers = {name: real_tensor(name, values[node]) for name, node in state.items()}
            values = {node: np.asarray(values[node]) for node in (*taken.results, *also)}
        self._read(taken, values, outcome)
        outcome.taps += taps_of(places, values)
        outcome.survey = survey_of(taken) if trial.surveyed else outcome.survey
        return self._as_compiled(taken, outcome) if trial.compiled else outcome

    def suspects(self, trial: Trial, error: float) -> list[Call]:
        return Moved(self._taken(trial), trial, partial(self._is_declared, held=set())).suspects(error)

    def train(
        self, witness: Witness, steps: int, norm: float | None = None, *, plain: bool = False
    ) -> History:
        taken = self._training if steps > 1 else self._training[:1]
        history = History(is_gathering=_is_gathering(taken[0]))
        witness.between_steps(0, self._weights(taken[0], taken[0].before), {})
        for number, each in enumerate(taken, start=1):
            values = arrays([*each.results, *(x.node for x in each.gradients.values())])
            history.losses.append(each.returned_in(values))
            for at, loss in enumerate(each.losses):
                name, passes = "optimizer" + f" {at + 1}" * (len(each.losses) > 1), (len(history.events),)
                updating = Updating(each, loss, values)
                history.events.append(Event("backward", number, loss.params, passes=passes))
                history.events.append(Event("update", number, loss.params, name, passes=passes))
                if all(is_finite(values[each.gradients[x].node]) for x in loss.params) or not _is_kept_finite(
                    each
                ):
                    witness.before_update(updating.update(name, number, norm))
                    witness.after_update(updating.weights(each.after), is_wrapper=False)
                if each is taken[-1]:
                    history.chains |= updating.chains()
                    history.climbing += updating.climbing()
            witness.between_steps(number, self._weights(each, each.after), {})
        if steps > 1:
            history.dropped, history.apart = carried.dropped(taken), list(carried.apart(taken[0]))
            history.repeated_draws = carried.repeated_draws(*taken[:2])
        return history

    @cached_property
    def _training(self) -> list[Taken]:
        def is_enough(steps: list[Taken]) -> bool:
            is_waiting = _is_gathering(steps[0]) and len(steps) < _MOST_STEPS
            return len(steps) >= _STEPS and (not is_waiting or any(map(_moves, steps[:-1])))

        steps = self._taped(0, is_enough)
        self._tapes |= {(0, after, False): each for after, each in enumerate(steps)}
        return steps

    def _taken(self, trial: Trial) -> Taken:
        key, is_own = (trial.batch, trial.after, not trial.dropout), trial.anew or trial.edits
        if self._training and key in self._tapes and not is_own:
            return self._tapes[key]
        try:
            *_, taken = self._taped(trial.batch, lambda steps: len(steps) > trial.after, trial)
            if not taken.gradients:
                raise CannotRun("the step takes no gradient on this batch")
        except Exception as error:
            raise CannotRun(str(error).strip().partition("\n")[0] or type(error).__name__) from error
        return taken if is_own else self._tapes.setdefault(key, taken)

    def _taped(
        self, first: int, is_enough: Callable[[list[Taken]], bool], trial: Trial | None = None
    ) -> list[Taken]:
        """Successive steps of a new run."""
        steps: list[Taken] = []
        trial = trial or Trial()
        with self.lent.sparing():
            run, batches = self._built(first), islice(cycle(self.loop.batches), first, None)
            while not (steps and is_enough(steps)):
                step = partial(self._step, run, _copy(next(batches), trial.edits))
                steps.append(take(lambda: self._named(state_of(run)), step, still=not trial.dropout))
        return steps

    def _natively(self) -> tuple[dict[str, jax.Array], object]:
        with self.lent.sparing():
            returned = self._step(run := self._built(0), _copy(self.loop.batches[0], {}))
            return self._named(state_of(run)), returned

    def _built(self, batch: int) -> Any:
        random_state.set_states(self.lent.seeds)
        run = made_own(self.loop.build())
        for each in repeat(self.loop.batches[batch], self._skipped):
            self._step(run, _copy(each, {}))
        return run

    def _step(self, run: object, batch: object) -> object:
        returned: list[object] = []
        self.loop.train(run, iter([batch]), lambda loss: bool(returned.append(loss)))  # type: ignore[func-returns-value]
        return returned[0]

    def _named(self, state: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {name.removeprefix(self._prefix): array for name, array in state.items()}

    def _is_declared(self, call: Call, held: set[str]) -> bool:
        names = (call.label, call.op, call.module)
        matching = {each for each in self._declared if any(fnmatchcase(name, each) for name in names)}
        held |= matching
        return bool(matching)

    def _read(self, taken: Taken, values: Mapping[Node, Array], outcome: Outcome) -> None:
        outcome.returned = taken.returned_in(values)
        for at, loss in enumerate(taken.losses):
            outcome.objectives.append(Objective(loss.params, (at,), taken.loss_in(loss, values)))
        for name in taken.trained:
            gradient = taken.gradients[name]
            outcome.grads[name] = real_tensor(name, gradient.shown(values[gradient.node]))
            outcome.lengths[name] = norm(outcome.grads[name])
        for node in taken.forward:
            if node.op in ("add", "reduce_sum", "div", "mul") and node.size == 1 and node.value is not None:
                outcome.terms.setdefault(line_of(node), []).append(
                    float(np.mean(np.asarray(node.value).real.astype(float)))
                )

    def _as_compiled(self, taken: Taken, outcome: Outcome) -> Outcome:
        """Compiled code shows no gradients, but the state that it makes of them."""
        state, _ = self._natively()
        buffers = {name: real_tensor(name, state[name]) for name in outcome.buffers if name in state}
        return replace(outcome, buffers=buffers, is_compiled=True, is_scaled=_is_kept_finite(taken))

    def _weights(self, taken: Taken, state: Mapping[str, Node]) -> Tensors:
        values = arrays(state[name] for name in self.params)
        single = {
            name: each.single for name, each in self._training[0].gradients.items() | taken.gradients.items()
        }
        return {
            name: real_tensor(name, single.get(name, np.asarray)(values[state[name]])) for name in self.params
        }


def _common_prefix(params: list[str], state: Mapping[str, object]) -> str:
    """As "state.params.", which says nothing. It stays where names would clash without it."""
    levels = zip(*(name.split(".")[:-1] for name in params), strict=False)
    shared = takewhile(
        lambda at: len(set(at[1])) == 1 and (not at[0] or "params" in at[1]), enumerate(levels)
    )
    prefix = "".join(f"{keys[0]}." for _, keys in shared)
    return prefix if len({name.removeprefix(prefix) for name in state}) == len(state) else ""


def _is_gathering(taken: Taken) -> bool:
    nodes = ancestors(
        taken.changed.values(), lambda node: node.op == "gradient" or Source.GRADIENT not in node.sources
    )
    return any("MultiSteps" in transformations_around(node) for node in nodes if node.op in ("add", "sub"))


def _moves(taken: Taken) -> bool:
    values = arrays(taken.halted)
    return any((values[new] != np.asarray(old.value)).any() for new, old in taken.halted.items())


def _is_kept_finite(taken: Taken) -> bool:
    """As a dynamic loss scale keeps the weights, while it overflows."""
    return all(map(is_finite, arrays(taken.halted).values()))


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
