"""Answers the checks of a JAX step. It is taped once for each batch, and a trial replays that graph."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from conformance.frameworks.history import History, Witness
from conformance.frameworks.jax import real_steps
from conformance.frameworks.jax.finite import first_not_finite, keeps_weights_finite
from conformance.frameworks.jax.graph import Node, line_of
from conformance.frameworks.jax.kernels import Replaying
from conformance.frameworks.jax.noise import Noise
from conformance.frameworks.jax.replay import Hook, replay
from conformance.frameworks.jax.slopes import Moved
from conformance.frameworks.jax.survey import passes_of, survey_of, tapped, taps_of
from conformance.frameworks.jax.taken import Taken
from conformance.frameworks.jax.tapes import Tapes
from conformance.frameworks.room import free_bytes
from conformance.frameworks.running import Runner
from conformance.frameworks.trial import Call, CannotRun, Objective, Outcome, Param, Trial
from conformance.tensors.arrays import real_tensor
from conformance.tensors.tensor import Array
from conformance.tensors.values import norm

_SKIPS = 4  # steps in which a dynamic loss scale falls to a sixteenth


class JaxRunner(Runner):
    compiler, is_functional = "jit", True

    def meet(self, run: object, twin: object, shared: set[int]) -> None:
        self._tapes = Tapes(self.loop, self.lent)
        steps = self._tapes.training
        trained = {name for taken in steps for name in taken.trained}
        for name, gradient in (each for taken in steps for each in taken.gradients.items()):
            shape = gradient.single(gradient.param.value).shape
            self.params[name] = Param(math.prod(shape), len(shape), name in trained, True, "")
        self.modules, self.room = list(steps[0].before), free_bytes() // 8

    def declare(self, surrogates: Sequence[str], scale: float) -> None:
        self._declared = surrogates

    def back_off(self) -> None:
        self._tapes = Tapes(self.loop, self.lent, self._tapes.skipped + _SKIPS)

    def train(
        self, witness: Witness, steps: int, norm: float | None = None, *, plain: bool = False
    ) -> History:
        return real_steps.show(self._tapes.training[: steps if norm else None], witness, norm)

    def run(self, trial: Trial) -> Outcome:
        taken = self._tapes.taken(trial)
        if trial.debugged:
            raise CannotRun(first_not_finite(taken))
        outcome = Outcome(passes=passes_of(taken), devices=taken.devices)
        if trial.shaken or trial.shift:
            moved = self._moved(trial, outcome.held)
            outcome.slopes.update((slopes := moved.slopes(values := moved.values())).items())
            outcome.blur = moved.blur(slopes) if trial.shift else 0.0
        else:
            values = _replayed(taken, trial, outcome)
        _read(taken, values, outcome)
        if trial.surveyed:
            outcome.survey = survey_of(taken)
        if trial.traced:
            outcome.terms = _scalars(taken)
        if trial.compiled:  # which shows no gradients, but the state that it makes of them
            state = self._tapes.compiled()
            outcome.buffers = {
                name: real_tensor(name, state[name]) for name in outcome.buffers if name in state
            }
            outcome.is_compiled, outcome.is_scaled = True, keeps_weights_finite(taken)
        return outcome

    def suspects(self, trial: Trial, error: float) -> list[Call]:
        return self._moved(trial, set()).suspects(error)

    def _moved(self, trial: Trial, used: set[str]) -> Moved:
        """`used` gathers the declarations that match a call."""

        def is_declared(call: Call) -> bool:
            names = (call.label, call.op, call.module)
            matching = {each for each in self._declared if any(fnmatchcase(name, each) for name in names)}
            used.update(matching)
            return bool(matching)

        return Moved(self._tapes.taken(trial), trial, is_declared)


def _replayed(taken: Taken, trial: Trial, outcome: Outcome) -> dict[Node, Array]:
    """Without dropout no update takes effect, and the layers are tapped."""
    state, places = (taken.changed, {}) if trial.dropout else ({}, tapped(taken))
    wanted = [*taken.results, *places, *(each for node in list(places)[:1] for each in node.inputs)]
    hook: Hook | None = Replaying(outcome.kernels, set(taken.forward)) if trial.replayed else None
    hook = hook if trial.noise is None else Noise(trial.noise, trial.gain)
    instead = {} if trial.dropout else taken.halted
    values = replay([*wanted, *state.values()], wide=trial.wide, hook=hook, instead=instead)
    outcome.buffers = {name: real_tensor(name, values[node]) for name, node in state.items()}
    outcome.taps += taps_of(taken, places, values)
    return values


def _read(taken: Taken, values: Mapping[Node, Array], outcome: Outcome) -> None:
    outcome.returned = taken.returned_in(values)
    for at, loss in enumerate(taken.losses):
        outcome.objectives.append(Objective(loss.params, (at,), taken.loss_in(loss, values)))
    for name in taken.trained:
        gradient = taken.gradients[name]
        outcome.grads[name] = real_tensor(name, gradient.shown(values[gradient.node]))
        outcome.lengths[name] = norm(outcome.grads[name])


def _scalars(taken: Taken) -> dict[str, list[float]]:
    """That the loss is made of, by line."""
    found: dict[str, list[float]] = {}
    for node in taken.forward:
        if node.is_real and node.size == 1 and node.primitive and isinstance(node.value, np.ndarray):
            found.setdefault(line_of(node), []).append(float(node.value.real.astype(float).mean()))
    return found
