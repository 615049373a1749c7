"""Lends a run what it shares with the caller, such as data or a frozen teacher, and returns it as it was."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks import objects, random_state, restoring
from conformance.frameworks.restoring import Undo
from conformance.frameworks.trees import is_module
from conformance.results.text import some
from conformance.tensors.arrays import is_instance
from conformance.weights.resume.shared_objects import Reached


@contextmanager
def guarded(shared: Iterable[Reached]) -> Iterator[Callable[[], None]]:
    """Yields a function that puts it all back early, so that one run leaves nothing to the next."""
    undos = [(held.name, undo) for held in shared for undo in _undos(held)]
    changed: dict[str, None] = {}

    def put_back() -> None:
        changed.update({name: None for name, undo in undos if undo()})

    try:
        yield put_back
    finally:
        put_back()
        undos.clear()
    if changed:
        raise InputError(
            f"build() returned the same {some(changed)} twice, and the run changed it; that is undone. "
            "It must make all that a step changes anew, for instance with copy.deepcopy"
        )


def _undos(held: Reached) -> Iterator[Undo]:
    value = held.value
    if is_instance(value, "jax", "Array"):
        yield partial(
            lambda _: False, frameworks.jax.arrays.host_views(value)
        )  # it only keeps the views alive
        return
    is_open = (
        not held.is_private or isinstance(value, np.ndarray) or random_state.own_state(value) is not None
    )
    if is_instance(value, "torch", "Tensor"):
        yield from frameworks.torch.memory.undos(value)
    elif is_open and not random_state.is_global(value) and (undo := restoring.of_contents(value)):
        yield undo
    if is_module(value):
        yield restoring.of_attributes(value)
    elif not (held.is_private or objects.is_closed(value, held.name)):
        yield restoring.of_attributes(value, objects.readable)
