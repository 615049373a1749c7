"""Reduces everything in a training run to fingerprints, each filed under its part of the run."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Number

import numpy as np

from conformance.weights import random_state
from conformance.weights.arrays import is_array, to_tensor
from conformance.weights.digests import digest
from conformance.weights.trees import Leaf, is_module, is_stateful, leaves

RANDOM = "random state"

# Tried on the class that holds a value and then on its name, in this order.
_PARTS = {
    "scaler": r"scaler|loss_scale|dynamic_scale",
    "scheduler": r"sched",
    "optimizer": r"optim|\bopt(\b|_)",
    "buffers": r"\b(buffers|batch_stats|stats)\b",
    "parameters": r"\b(params|parameters|weights)\b",
    RANDOM: r"\b(rngs?|key)\b",
}


@dataclass(frozen=True)
class Value:
    part: str = field(compare=False)
    fingerprint: Hashable
    shown: str = field(default="", compare=False)  # for a scalar
    has_nan: bool = False


RunState = dict[str, Value]


def fingerprint_run(run: object) -> RunState:
    found = {leaf.name: _fingerprint(leaf) for leaf in run_leaves(run)}
    generators = {
        f"global {name}": Value(RANDOM, _of_generator(state))
        for name, state in random_state.get_states().items()
    }
    return {name: value for name, value in found.items() if value} | generators


def fingerprint_output(output: object) -> RunState:
    """What a step returned: its loss, or any tree of metrics."""
    found = {leaf.name: _fingerprint(leaf) for leaf in leaves({"output": output})}
    return {name: replace(value, part="output") for name, value in found.items() if value}


def unseen(run: object) -> list[str]:
    """Objects whose state, if they have one, cannot be read."""
    return [
        f"{leaf.name} ({type(leaf.value).__name__})"
        for leaf in run_leaves(run)
        if not (_is_plain(leaf.value) or is_array(leaf.value) or callable(leaf.value))
        and random_state.own_state(leaf.value) is None
    ]


def run_leaves(run: object) -> Iterator[Leaf]:
    # A trainer's attributes are what it has; its own state_dict() is only what it remembers to save.
    is_trainer = hasattr(run, "__dict__") and not is_module(run) and not isinstance(run, dict | list | tuple)
    return leaves(vars(run) if is_trainer else run)


def _fingerprint(leaf: Leaf) -> Value | None:
    value = leaf.value
    if (state := random_state.own_state(value)) is not None:
        return Value(RANDOM, _of_generator(state))
    if is_array(value):
        tensor = to_tensor(leaf.name, value)
        if tensor.shape:
            found = digest(tensor)
            return Value(_part(leaf), (found.shape, found.dtype, found.key), has_nan=bool(found.nans))
        value = tensor.load().item()  # a counter may be saved as an int and come back as an array
    if not _is_plain(value):
        return None
    has_nan = value != value
    return Value(_part(leaf), "nan" if has_nan else value, repr(value), has_nan)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, Number | str | bytes)


def _of_generator(state: object) -> Hashable:
    return tuple(
        np.asarray(leaf.value).tobytes() if is_array(leaf.value) else leaf.value for leaf in leaves(state)
    )


def _part(leaf: Leaf) -> str:
    if is_module(leaf.owner):
        if leaf.transient and re.search(r"\b(key|count)$", leaf.name):
            return RANDOM
        return "buffers" if leaf.role == "buffer" else "parameters"
    classes = " ".join(each.__name__ for each in type(leaf.owner).__mro__) if is_stateful(leaf.owner) else ""
    for text in (classes, leaf.name):
        for part, pattern in _PARTS.items():
            if re.search(pattern, text, re.IGNORECASE):
                return part
    return leaf.name.partition(".")[0]
