"""Raises `Unsupported` for what a framework does not have, or an adapter does not translate."""

import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeVar

from conformance.adapter import Unsupported
from conformance.spec import Case, Optimizer, features

T = TypeVar("T")

# For a framework whose parameters are always dense.
STRIDED_LAYOUTS = [f"{part}.layout={x}" for part in ("case", "resume") for x in ("transposed", "strided")]


def refuse_features(reasons: Mapping[str, str], part: Case | Optimizer) -> None:
    needed = features(part)
    for feature, reason in reasons.items():
        if feature in needed:
            raise Unsupported(reason)


def translation_of(part: object, table: Mapping[type, T]) -> T:
    """So a new layer or optimizer can come to one adapter at a time."""
    if type(part) not in table:
        raise Unsupported(f"the adapter does not translate {type(part).__name__}")
    return table[type(part)]


def framework_class(module: ModuleType, name: str) -> Any:
    if not hasattr(module, name):
        raise Unsupported(f"{module.__name__} has no {name}")
    return getattr(module, name)


def optimizer_translation(optimizer: Optimizer, table: Mapping[type, T], module: ModuleType) -> T:
    """Without an entry, the reason says whether the framework or the adapter falls short."""
    if type(optimizer) not in table:
        framework_class(module, type(optimizer).__name__)
    return translation_of(optimizer, table)


def accepted_arguments(kind: Callable[..., Any], name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that an optimizer takes. The others must be zero, where each does nothing."""
    known = inspect.signature(kind).parameters
    for missing in sorted(arguments.keys() - known.keys()):
        if arguments[missing]:
            raise Unsupported(f"{name} has no {missing}")
    return {key: value for key, value in arguments.items() if key in known}
