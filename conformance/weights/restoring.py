"""Puts one object back as it was: an array, a random generator, a container, or its attributes."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from conformance.weights import objects, random_state

Undo = Callable[[], bool]  # says whether the state had changed


def of_contents(value: Any) -> Undo | None:
    kind = type(value)  # isinstance would wake a lazy proxy
    if issubclass(kind, np.ndarray):
        is_mutable = value.flags.writeable and not value.dtype.hasobject
        return partial(_undo_array, value, value.copy()) if is_mutable else None
    if issubclass(kind, dict):
        return partial(_undo_dict, value, dict(value))
    if issubclass(kind, list | deque | set | bytearray):
        return partial(_undo_collection, value, list(value))
    state = random_state.own_state(value)
    return None if state is None else partial(_undo_generator, value, state)


def of_attributes(value: object) -> Undo:
    return partial(_undo_attributes, value, objects.attributes(value))


def _undo_array(array: Any, saved: Any) -> bool:
    changed = bool(array.tobytes() != saved.tobytes())
    if changed:
        array[...] = saved
    return changed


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


def _undo_attributes(value: object, saved: dict[str, Any]) -> bool:
    now = objects.attributes(value)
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
