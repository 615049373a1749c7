"""Refusing what a framework lacks, and what an adapter has not been taught."""

import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from conformance.adapter import Unsupported
from conformance.spec import Case, features

T = TypeVar("T")


def refuse_features(reasons: Mapping[str, str], case: Case) -> None:
    needed = features(case)
    for feature, reason in reasons.items():
        if feature in needed:
            raise Unsupported(reason)


def row_for(part: object, table: Mapping[type, T]) -> T:
    """So a new layer or optimizer can come to one adapter at a time."""
    if type(part) not in table:
        raise Unsupported(f"the adapter does not translate {type(part).__name__}")
    return table[type(part)]


def provided(module: ModuleType, name: str) -> Any:
    if not hasattr(module, name):
        raise Unsupported(f"{module.__name__} has no {name}")
    return getattr(module, name)


def accepted(kind: Callable[..., Any], name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that an optimizer takes. The others must be zero, where each does nothing."""
    known = inspect.signature(kind).parameters
    for missing in sorted(arguments.keys() - known.keys()):
        if arguments[missing]:
            raise Unsupported(f"{name} has no {missing}")
    return {key: value for key, value in arguments.items() if key in known}
