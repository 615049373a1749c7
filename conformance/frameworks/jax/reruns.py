"""Runs a JAX user's own step function in float64 and with noise, for a recording."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.jax.formats import arithmetic_unit
from conformance.frameworks.jax.graph import Node, Source, ancestors
from conformance.frameworks.jax.noise import Noise
from conformance.frameworks.jax.replay import Hook, arrays
from conformance.frameworks.jax.state import is_object, state_of, take, with_own_arrays
from conformance.frameworks.jax.taken import Taken
from conformance.frameworks.reruns import NEAR, Rerun, Reruns
from conformance.frameworks.rollback import rolled_back
from conformance.frameworks.trial import CannotRun
from conformance.frameworks.watcher import WatchedStep
from conformance.tensors.arrays import real_tensor

_KINKS = ("abs", "ge", "gt", "le", "lt", "max", "min")
_CHOICES = ("argmax", "argmin", "floor", "round", "reduce_window_max", "reduce_window_min", "sort", "top_k")
_COPY = "#"  # between the name of an array and the number of its use among the arguments


def reruns(step: partial[object], model: object, given: Mapping[str, Any], buffers: Sequence[str]) -> Reruns:
    """`given` are the arrays that the recording started from, unless it has an NNX `model`."""
    try:
        with random_state.preserved(), rolled_back(model, step):
            taken = _of_model(step, model) if model is not None else _of_trees(step, given, buffers)
        if not taken.gradients:
            raise InputError(
                "float64: the function takes no gradient of the parameters that record was given"
            )
        unit = max(arithmetic_unit(x) for x in ancestors(taken.results) if x.is_real and x.dtype.itemsize > 1)
        seen = WatchedStep()
        run = partial(_rerun, taken, {name: taken.changed[name] for name in buffers if name in taken.changed})
        exact = run(wide=True, hook=partial(_note_kink, seen, unit))
    except CannotRun as obstacle:
        raise InputError(f"float64: {obstacle}; record without it") from None
    exact.seen.has_kinks, exact.seen.near_kink = seen.has_kinks, seen.near_kink
    return Reruns(exact, run(), lambda seed: run(hook=Noise(seed)), unit, has_narrow_constants=True)


def _of_model(step: partial[object], model: object) -> Taken:
    with_own_arrays(model)
    return take(partial(state_of, model), step)


def _of_trees(step: partial[object], given: Mapping[str, Any], buffers: Sequence[str]) -> Taken:
    """One array may stand for several parameters, or for an average of them too, so each use gets a copy."""
    names, uses = defaultdict(list), Counter[int]()
    state: dict[str, Any] = {}
    for name, array in given.items():
        names[id(array)].append(name)

    def copied(leaf: object) -> object:
        if not (own := names.get(id(leaf))):
            return leaf
        count, at = divmod(uses[id(leaf)], len(own))
        uses[id(leaf)] += 1
        return state.setdefault(own[at] + f"{_COPY}{count}" * bool(count), with_own_arrays(leaf))

    arguments = jax.tree.map(copied, (step.args, step.keywords), is_leaf=is_object)
    state |= {name: x for name, x in given.items() if name not in state and isinstance(x, jax.Array)}

    def call() -> None:
        """A new buffer is the array under its name, in what the function returns or assigns to."""
        results = state_of([step.func(*arguments[0], **arguments[1]), arguments])
        for name in filter(state.__contains__, buffers):
            old = state[name]
            found = (x for path, x in results.items() if f".{path}".endswith(f".{name}") and x is not old)
            state[name] = next((each for each in found if each.shape == old.shape), old)

    taken = take(state.copy, call)
    used = {name.partition(_COPY)[0]: each.param for name, each in taken.gradients.items()}
    return replace(
        taken, before={name: used.get(name, x) for name, x in taken.before.items() if _COPY not in name}
    )


def _rerun(
    taken: Taken, buffers: Mapping[str, Node], *, wide: bool = False, hook: Hook | None = None
) -> Rerun:
    nodes = [*taken.results, *(each.node for each in taken.gradients.values()), *buffers.values()]
    values = arrays(nodes, wide=wide, hook=hook)
    grads = {name: real_tensor(name, each.shown(values[each.node])) for name, each in taken.gradients.items()}
    loss = sum(taken.loss_in(each, values) for each in taken.losses)
    return Rerun(
        loss, WatchedStep(grads), {name: real_tensor(name, values[x]) for name, x in buffers.items()}
    )


def _note_kink(seen: WatchedStep, unit: float, node: Node, value: Any, inputs: Sequence[Any]) -> Any:
    if seen.near_kink or Source.STATE not in node.sources:
        return value
    if node.op in _CHOICES:
        seen.has_kinks = seen.near_kink = True
    elif node.op in _KINKS and node.inputs[0].is_real:
        sides = [each.reshape(node.devices, -1) for each in inputs]
        apart = (sides[0] - sum(sides[1:])).real
        sizes = np.abs(apart[np.isfinite(apart) & (apart != 0)])
        if (apart > 0).any() and (apart < 0).any():  # unlike the guards of a softmax or a variance
            seen.has_kinks, seen.near_kink = True, bool((sizes < NEAR * unit * sizes.mean()).any())
    elif node.op == "reduce_max":
        seen.has_kinks |= node.size * node.inputs[0].shape[-1] != node.inputs[0].size  # no softmax's
    return value
