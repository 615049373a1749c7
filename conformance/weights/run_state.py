"""Reduces everything in a training run to fingerprints, each filed under its part of the run."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from numbers import Number

import numpy as np

from conformance.weights import random_state
from conformance.weights.arrays import is_array, to_tensor
from conformance.weights.digests import digest
from conformance.weights.dtypes import is_integer
from conformance.weights.trees import Leaf, is_module, is_stateful, leaves

RANDOM = "random state"

# Tried on the class that holds a value and then on its name, in this order.
_PARTS = {
    "scaler": r"scaler|loss_scale|dynamic_scale",
    "scheduler": r"sched",
    "optimizer": r"optim|\bopt(\b|_)",
    "buffers": r"\b(buffers|batch_stats|stats)\b",
    "parameters": r"\b(params|parameters|weights|model)\b",
    RANDOM: r"(\b|_)(rngs?|key)$",
}


@dataclass(frozen=True)
class Value:
    part: str = field(compare=False)
    fingerprint: Hashable
    shown: str = field(default="", compare=False)  # for a scalar
    can_train: bool = field(default=False, compare=False)  # not a counter or a setting
    has_nan: bool = field(default=False, compare=False)


RunState = dict[str, Value]


def fingerprint_run(run: object) -> RunState:
    found = {leaf.name: _fingerprint(leaf, _part(leaf)) for leaf in _run_leaves(run)}
    generators = {
        f"global {name}": Value(RANDOM, _of_generator(state))
        for name, state in random_state.get_states().items()
    }
    return {name: value for name, value in found.items() if value} | generators


def fingerprint_output(output: object) -> RunState:
    """What a step returned: its loss, or any tree of metrics."""
    found = {leaf.name: _fingerprint(leaf, "output") for leaf in leaves({"output": output})}
    return {name: value for name, value in found.items() if value}


def unseen(run: object) -> list[str]:
    """Objects whose state, if they have one, cannot be read."""
    return [
        f"{leaf.name} ({type(leaf.value).__name__})"
        for leaf in _run_leaves(run)
        if not (_is_plain(leaf.value) or is_array(leaf.value) or callable(leaf.value))
        and random_state.own_state(leaf.value) is None
    ]


def mutable_parts(run: object) -> dict[int, str]:
    """What a step may change in place, by identity."""
    found = {}
    for leaf in _run_leaves(run):
        if leaf.owner is not None:
            found[id(leaf.owner)] = type(leaf.owner).__name__
        elif isinstance(leaf.value, np.ndarray) or hasattr(leaf.value, "requires_grad"):
            found[id(leaf.value)] = leaf.name
    return found


def _run_leaves(run: object) -> Iterator[Leaf]:
    # A trainer's attributes are what it has; its own state_dict() is only what it remembers to save.
    is_trainer = hasattr(run, "__dict__") and not is_module(run) and not isinstance(run, dict | list | tuple)
    return leaves(vars(run) if is_trainer else run)


def _fingerprint(leaf: Leaf, part: str) -> Value | None:
    value = leaf.value
    if (state := random_state.own_state(value)) is not None:
        return Value(RANDOM, _of_generator(state))
    is_weight = part in ("parameters", "output")  # as against a setting, in which NaN may mean "not yet"
    if is_array(value):
        tensor = to_tensor(leaf.name, value)
        is_weight = not is_integer(tensor.dtype)
        if tensor.shape:
            found = digest(tensor)
            return Value(part, (found.shape, found.dtype, found.key), "", is_weight, bool(found.nans))
        value = tensor.load().item()  # a counter may be saved as an int and come back as an array
    if not _is_plain(value):
        return None
    is_nan = value != value
    return Value(part, "nan" if is_nan else value, repr(value), is_weight, is_nan and is_weight)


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
