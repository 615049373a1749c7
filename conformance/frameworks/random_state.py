"""The process's random generators: part of a run's state, though no checkpoint object holds them."""

import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from conformance import frameworks
from conformance.frameworks.trees import leaves
from conformance.tensors.arrays import is_array, is_instance, loaded

Accessors = dict[str, tuple[Callable[[], Any], Callable[[Any], None]]]  # get and set, for each generator


class PendingSeed(NamedTuple):
    """In place of the state of a device that has not been started."""

    seed: int


def get_states() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _accessors().items()}


def set_states(states: dict[str, Any]) -> None:
    generators = _accessors()
    for name, state in states.items():
        generators[name][1](state)


@contextmanager
def preserved() -> Iterator[None]:
    states = get_states()
    try:
        yield
    finally:
        set_states(states)


def own_state(value: Any) -> object:
    """The state of a generator that a run holds; None for anything else."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.BitGenerator):
        return value.state
    if isinstance(value, np.random.RandomState) or is_instance(value, "torch", "Generator"):
        return value.get_state()
    is_seeded = isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    return value.getstate() if is_seeded else None


def set_own_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def is_global(generator: object) -> bool:
    """Whether `preserved` covers it. `torch.manual_seed` returns one such."""
    if is_instance(generator, "torch", "Generator"):
        return frameworks.torch.generators.is_global(generator)
    return any(generator is getattr(get, "__self__", None) for get in (random.getstate, np.random.get_state))


def fingerprint(state: object) -> Hashable:
    return tuple(
        np.asarray(leaf.value).tobytes() if is_array(leaf.value) else leaf.value for leaf in leaves(state)
    )


def _accessors() -> Accessors:
    found: Accessors = {
        "random": (random.getstate, random.setstate),
        "numpy.random": (np.random.get_state, np.random.set_state),
    }
    return found | frameworks.torch.generators.accessors() if loaded("torch") else found
