"""Puts one object back as it was: an array, a random generator, a container, or its attributes."""

import array
import queue
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from conformance.frameworks import objects, random_state

Undo = Callable[[], bool]  # says whether the state had changed


def of_contents(value: Any) -> Undo | None:
    kind = type(value)  # isinstance would wake a lazy proxy
    if issubclass(kind, np.ndarray):
        return partial(_undo_array, value, value.copy(), ...) if value.flags.writeable else None
    if issubclass(kind, bytearray | array.array):
        return partial(_undo_array, value, value[:], slice(None))
    if issubclass(kind, objects.C_DATA):
        return of_contents(np.frombuffer(value, np.uint8))
    if issubclass(kind, queue.Queue):
        return of_contents(value.queue)
    if issubclass(kind, dict):
        return of_entries(value, lambda: value)
    if issubclass(kind, list | deque | set):
        return partial(_undo_collection, value, list(value))
    state = random_state.own_state(value)
    return None if state is None else partial(_undo_generator, value, state)


def of_entries(table: dict[Any, Any], read: Callable[[], dict[Any, Any]]) -> Undo:
    """Only those that `read` gives, now or later."""
    return partial(_undo_names, dict(read()), read, table.__setitem__, table.__delitem__)


def of_attributes(value: object, read: Callable[[Any], dict[str, Any]] = objects.attributes) -> Undo:
    """An instance's own `__setattr__` is not run."""
    put, drop = (
        (setattr, delattr) if issubclass(type(value), type) else (object.__setattr__, object.__delattr__)
    )
    return partial(_undo_names, read(value), partial(read, value), partial(put, value), partial(drop, value))


def _undo_names(
    saved: dict[Any, Any],
    read: Callable[[], dict[Any, Any]],
    put: Callable[..., None],
    drop: Callable[..., None],
) -> bool:
    """To fill a cache or to switch to `eval()` is undone too, but is no change of state."""
    now = read()
    differing = [key for key, value in saved.items() if key not in now or not _same(now[key], value)]
    for key in now.keys() - saved.keys():
        drop(key)
    for key in differing:
        put(key, saved[key])
    return any(saved[key] is not None and key != "training" for key in differing)


def _undo_array(values: Any, saved: Any, everything: object) -> bool:
    changed = _bits(values) != _bits(saved)
    if changed:
        values[everything] = saved
    return changed


def _bits(values: Any) -> object:
    """Those of an array of objects are their addresses, which the saved copy keeps in use."""
    if not isinstance(values, np.ndarray):
        return bytes(values)
    if values.dtype.names:  # a copy need not keep the padding between fields
        return [_bits(values[name]) for name in values.dtype.names]
    return values.tolist() if values.dtype.kind == "T" else values.tobytes()


def _undo_generator(generator: object, state: object) -> bool:
    now = random_state.own_state(generator)
    random_state.set_own_state(generator, state)
    return random_state.fingerprint(now) != random_state.fingerprint(state)


def _undo_collection(collection: Any, saved: Any) -> bool:
    changed = len(collection) != len(saved) or not all(map(_same, collection, saved))
    if changed:
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(saved)
    return changed


def _same(first: object, second: object) -> bool:
    return first is second or (
        isinstance(first, int | float | str) and type(first) is type(second) and first == second
    )
