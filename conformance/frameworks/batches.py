"""Reads and replaces the arrays of a batch, whatever it is made of."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from conformance.errors import InputError
from conformance.frameworks import objects
from conformance.frameworks.trial import Path
from conformance.tensors.arrays import is_array
from conformance.tensors.tensor import MAX_NESTING


def rebuilt(node: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy, with `change` applied to all that is no container. A list of plain values is none."""
    if len(path) > MAX_NESTING:
        raise InputError(f"a batch is nested more than {MAX_NESTING} deep, or in a circle")
    if isinstance(node, Mapping):
        twin = copy.copy(node) if isinstance(node, MutableMapping) else {}
        for key, value in node.items():
            twin[key] = rebuilt(value, change, (*path, key))
        return twin
    if isinstance(node, list | tuple) and not all(map(objects.is_plain, node)):
        keys = getattr(node, "_fields", range(len(node)))
        items = [rebuilt(value, change, (*path, key)) for key, value in zip(keys, node, strict=True)]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    is_record = dataclasses.is_dataclass(type(node)) or type(node) in objects.BAGS
    if not is_array(node) and (is_record or objects.is_users(type(node).__module__)):
        twin = copy.copy(node)
        for key, value in objects.attributes(node).items():
            object.__setattr__(twin, key, rebuilt(value, change, (*path, key)))
        return twin
    return change(path, node)


def leaves_of(batch: object) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    rebuilt(batch, found.setdefault)
    return found
