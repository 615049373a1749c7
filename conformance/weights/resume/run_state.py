"""Reduces everything in a training run to fingerprints, each filed under its part of the run."""

import inspect
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.objects import is_plain
from conformance.frameworks.resumable import View
from conformance.frameworks.trees import Leaf, is_module, is_stateful, leaves
from conformance.tensors.arrays import is_array, is_instance, to_tensor
from conformance.tensors.digests import digest
from conformance.tensors.dtypes import is_integer
from conformance.tensors.tensor import Array, LazyTensor
from conformance.weights.resume.run_entries import Series
from conformance.weights.resume.run_tree import Source, run_leaves

RANDOM, POSITION = "random state", "data position"
_HEAD = 64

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
class ValueFingerprint:
    part: str = field(compare=False)
    fingerprint: Hashable
    shown: str = field(default="", compare=False)  # for a scalar
    can_train: bool = field(default=False, compare=False)  # not a counter or a setting
    has_nan: bool = field(default=False, compare=False)
    source: Source | None = field(default=None, compare=False)  # of a Python value; an array has none
    is_attribute: bool = field(default=False, compare=False)  # as against declared state
    dtype: str = field(default="", compare=False)
    head: Array | None = field(default=None, compare=False)  # the first of its real numbers


RunState = dict[str, ValueFingerprint]


def fingerprint_run(run: View) -> RunState:
    found = {leaf.name: _fingerprint(leaf, _part(leaf, source), source) for leaf, source in run_leaves(run)}
    generators = {
        # Python's state is 625 numbers that can be hashed as they are, and are slow to walk.
        f"global {name}": ValueFingerprint(
            RANDOM, state if name == "random" else random_state.fingerprint(state)
        )
        for name, state in random_state.get_states().items()
        if not isinstance(state, random_state.PendingSeed)
    }
    return {name: value for name, value in found.items() if value} | generators


def fingerprint_output(output: object) -> RunState:
    """What a step returned: its loss, or any tree of metrics."""
    found = {leaf.name: _fingerprint(leaf, "output", "declared") for leaf in leaves({"output": output})}
    return {name: value for name, value in found.items() if value}


def fingerprint_batches(batches: object) -> RunState:
    """What a trainer's loader gave for one step, as one value."""
    if batches is None:
        return {}
    found = tuple((leaf.name, _fingerprint(leaf, "", "user")) for leaf in leaves(batches))
    return {"batches": ValueFingerprint(POSITION, found)}


def unseen(run: View) -> list[str]:
    """Objects whose state, if they have one, is not read."""
    return [
        f"{leaf.name} ({type(leaf.value).__name__})"
        for leaf, source in run_leaves(run)
        if not (inspect.isroutine(leaf.value) or inspect.isclass(leaf.value))
        and not (source == "declared" and is_array(leaf.value))
        and _fingerprint(leaf, "", source) is None
    ]


def _fingerprint(leaf: Leaf, part: str, source: Source) -> ValueFingerprint | None:
    value, declared = leaf.value, source == "declared"
    if (state := random_state.own_state(value)) is not None:
        return ValueFingerprint(RANDOM, random_state.fingerprint(state))
    if isinstance(value, Series):
        return ValueFingerprint(part, value, source=source)
    # As against a setting, in which NaN may mean "not yet".
    is_weight = declared and part in ("parameters", "output")
    if is_array(value):
        if (tensor := to_tensor(leaf.name, value) if declared else _if_readable(value)) is None:
            return None
        is_weight = not is_integer(tensor.dtype)
        if tensor.shape:
            found = digest(tensor)
            return ValueFingerprint(
                part,
                (found.shape, found.dtype, found.key),
                "",
                is_weight,
                declared and found.nans > 0,
                is_attribute=not declared,
                dtype=str(found.dtype),
                head=tensor.read(0, min(tensor.size, _HEAD)).astype(complex) if is_weight else None,
            )
        value = tensor.load().item()  # a counter may be saved as an int and come back as an array
    if not is_plain(value):
        return None
    is_nan = value != value
    has_nan = declared and is_nan and is_weight
    is_python = isinstance(leaf.value, float) or not is_array(leaf.value)  # np.mean of timings is a float
    found_in, head = source if is_python else None, np.array([value]) if isinstance(value, float) else None
    return ValueFingerprint(
        part, "nan" if is_nan else value, repr(value), is_weight, has_nan, found_in, head=head
    )


def _if_readable(value: Any) -> LazyTensor | None:
    """An attribute may hold a table of strings, a meta tensor, or a view of memory that FSDP has freed."""
    try:
        is_freed = is_instance(value, "torch", "Tensor") and frameworks.torch.memory.is_freed(value)
        return None if is_freed else to_tensor("", value)
    except (InputError, RuntimeError):
        return None


def _part(leaf: Leaf, source: Source) -> str:
    if is_module(leaf.owner):
        if source != "declared" and not leaf.role:
            return "attributes"
        if leaf.transient and re.search(r"\b(key|count)$", leaf.name):
            return RANDOM
        return "buffers" if leaf.role == "buffer" else "parameters"
    classes = " ".join(each.__name__ for each in type(leaf.owner).__mro__) if is_stateful(leaf.owner) else ""
    for text in (classes, leaf.name):
        for part, pattern in _PARTS.items():
            if re.search(pattern, text, re.IGNORECASE):
                return part
    return leaf.name.partition(".")[0]
