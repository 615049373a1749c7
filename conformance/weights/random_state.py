"""The process's random generators: part of a run's state, though no checkpoint object holds them."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


def get_states() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _generators().items()}


def set_states(states: dict[str, Any]) -> None:
    generators = _generators()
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
    torch = sys.modules.get("torch")
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState) or (torch and isinstance(value, torch.Generator)):
        return value.get_state()
    return value.getstate() if isinstance(value, random.Random) else None


def _generators() -> dict[str, tuple[Callable[[], Any], Callable[[Any], None]]]:
    found: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
        "random": (random.getstate, random.setstate),
        "numpy.random": (np.random.get_state, np.random.set_state),
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = (torch.get_rng_state, torch.set_rng_state)
        if torch.cuda.is_initialized():
            found["torch.cuda"] = (torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all)
    return found
