"""What a collection or an ordinary object in a run holds, one level down."""

import array
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from conformance.frameworks import objects
from conformance.frameworks.objects import is_plain
from conformance.frameworks.trees import Leaf, is_module, is_stateful
from conformance.tensors.arrays import is_array, is_instance


@dataclass(frozen=True)
class Series:
    """A collection of plain values, compared as one."""

    values: Hashable


LAZY = Series("lazy")  # a lazy module's tensor before its first forward


def held_by(value: object, name: str) -> dict[str, Any] | None:
    """The attributes that may be state; None for an object that cannot be looked into."""
    if objects.is_closed(value, name):
        return None
    held = objects.readable(value)
    if objects.is_installed(type(value)):
        # A library knows what of its optimizer is state, and what of its array is values.
        is_known = is_array(value) or (is_stateful(value) and not is_module(value))
        return None if is_known and not is_instance(value, "torch", "Tensor") else held or None
    if is_instance(value, "torch.optim", "Optimizer"):  # these are in its state_dict() under other names
        return {name: each for name, each in held.items() if name not in ("state", "param_groups")}
    return held if held or hasattr(value, "__dict__") else None


def entries_of(value: Any, declared: bool) -> list[Leaf] | None:
    """Plain values go together as a Series, but for those of a declared list or of a record."""
    if isinstance(value, dict):
        return [Leaf(name, held) for name, held in objects.labelled(value.items())]
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return [Leaf(name, value[name]) for name in value.dtype.names]
    if (held := objects.members(value)) is None:
        return None if (whole := _as_one(value)) is None else [Leaf("", Series(whole))]
    if isinstance(value, set | frozenset):
        return [Leaf("", Series(_member(value)))] if held else []
    others = [Leaf(str(index), each) for index, each in enumerate(held) if not is_plain(each)]
    if (declared and isinstance(value, list | tuple)) or (others and isinstance(value, tuple)):
        names = getattr(value, "_fields", range(len(held))) if isinstance(value, tuple) else range(len(held))
        return [Leaf(str(name), each) for name, each in zip(names, held, strict=True)]
    if len(others) == len(held):
        return others
    return [Leaf("", Series(tuple(_member(each) if is_plain(each) else ... for each in held))), *others]


def _as_one(value: Any) -> Hashable:
    """None, unless the value is all there in its text or its bytes."""
    if objects.is_lazy(value):
        return LAZY.values
    if isinstance(value, Enum | np.dtype) or is_instance(value, "torch", "dtype", "device", "qscheme"):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return None if is_array(value) else value.tobytes()
    return bytes(value) if isinstance(value, (bytearray, array.array, *objects.C_DATA)) else None


def _member(value: Any, depth: int = 2) -> Hashable:
    """Equal in every build. A set's members have no position to be named by, so they go by what they hold."""
    if is_plain(value):
        return "nan" if value != value else value
    if isinstance(value, tuple):
        return tuple(_member(each, depth) for each in value)
    if isinstance(value, set | frozenset):
        return frozenset(Counter(_member(each, depth) for each in value).items())
    held = held_by(value, "") if depth else None
    return type(value).__name__, *(_member(each, depth - 1) for each in (held or {}).values())
