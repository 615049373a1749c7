"""What a trainer can do wrong that its record would not show: share memory, or return the wrong types."""

import copy
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np

from conformance.spec import Array, State, StepResult

T = TypeVar("T")


class BrokenContract(Exception):
    """The adapter broke its contract. The message tells its author how."""


class ContractGuard:
    """Copies all that crosses to or from a trainer, and notices when the trainer's side changes later."""

    def __init__(self) -> None:
        self._crossed: list[tuple[str, Any, Any]] = []

    def give(self, value: T, method: str) -> T:
        theirs = copy.deepcopy(value)
        self._crossed.append((f"which {method} was given", theirs, value))
        return theirs

    def take(self, value: T, method: str, due: type[State | StepResult]) -> T:
        if not isinstance(value, due):
            raise BrokenContract(
                f"{method} returned {type(value).__name__}, not a conformance.spec.{due.__name__}"
            )
        for name, x in _leaves(value):
            field = name.partition("[")[0]
            if (
                field in _ARRAYS
                and not isinstance(x, np.ndarray | np.generic)
                and (x is not None or field not in _OPTIONAL)
            ):
                raise BrokenContract(
                    f"{method} returned {type(x).__name__} as {name}, where a NumPy array is due"
                )
        ours = copy.deepcopy(value)
        self._crossed.append((f"which {method} returned", value, ours))
        return ours

    def inspect(self) -> None:
        """Of all that crossed since the last inspection."""
        for how, theirs, ours in self._crossed:
            kept = dict(_leaves(ours))
            for name, x in _leaves(theirs):
                if isinstance(x, np.ndarray) and _differs(x, kept.get(name)):
                    raise BrokenContract(
                        f"train_step changed {name}, {how}: it aliases a live tensor, so copy it"
                    )
        self._crossed.clear()


_OPTIONAL = {"handed_grads", "left_grads"}
_ARRAYS = {"params", "buffers", "slots", "averages", "output", "input_grads", "grads", "masks", *_OPTIONAL}


def _differs(array: Array, kept: Array | None) -> bool:
    return kept is None or array.tobytes() != kept.tobytes()


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if is_dataclass(value):
        for field in fields(value):
            yield from _leaves(getattr(value, field.name), f"{name}.{field.name}".lstrip("."))
    elif isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{name}[{key!r}]")
    else:
        yield name, value
