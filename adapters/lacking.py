"""Refusing what a framework lacks, by a table of features or by its optimizers' signatures."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from conformance.adapter import Unsupported
from conformance.spec import Case, features


def refuse_features(reasons: Mapping[str, str], case: Case) -> None:
    needed = features(case)
    for feature, reason in reasons.items():
        if feature in needed:
            raise Unsupported(reason)


def accepted(kind: Callable[..., Any], name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that an optimizer takes. The others must be zero, where each does nothing."""
    known = inspect.signature(kind).parameters
    for missing in sorted(arguments.keys() - known.keys()):
        if arguments[missing]:
            raise Unsupported(f"{name} has no {missing}")
    return {key: value for key, value in arguments.items() if key in known}
