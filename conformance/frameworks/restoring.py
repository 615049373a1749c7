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
        return partial(_undo_dict, value, dict(value))
    if issubclass(kind, list | deque | set):
        return partial(_undo_collection, value, list(value))
    state = random_state.own_state(value)
    return None if state is None else partial(_undo_generator, value, state)


def of_attributes(value: object, read: Callable[[object], dict[str, Any]] = objects.attributes) -> Undo:
    return partial(_undo_attributes, value, read, read(value))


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


def _undo_dict(mapping: dict[Any, Any], saved: dict[Any, Any]) -> bool:
    """To fill a cache or to switch to `eval()` is undone too, but is no change of state."""
    differing = [key for key, value in saved.items() if key not in mapping or not _same(mapping[key], value)]
    for key in mapping.keys() - saved.keys():
        del mapping[key]
    for key in differing:
        mapping[key] = saved[key]
    return any(saved[key] is not None and key != "training" for key in differing)


def _undo_attributes(value: object, read: Callable[[object], dict[str, Any]], saved: dict[str, Any]) -> bool:
    now = read(value)
    wanted = dict(now)
    changed = _undo_dict(wanted, saved)
    for name in now.keys() - wanted.keys():
        object.__delattr__(value, name)
    for name, each in wanted.items():
        if name not in now or now[name] is not each:
            object.__setattr__(value, name, each)
    return changed


def _same(first: object, second: object) -> bool:
    return first is second or (
        isinstance(first, int | float | str) and type(first) is type(second) and first == second
    )
