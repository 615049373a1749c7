"""Lets a fault stand in for one formula, so that the formulas themselves need no flags."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Formula(Generic[P, R]):
    def __init__(self, original: Callable[P, R]) -> None:
        self.original = original

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        replacements, used = _scope.get()
        used.add(self)
        result: R = replacements.get(self, self.original)(*args, **kwargs)
        return result


formula = Formula
Replacements = Mapping[Formula[..., Any], Callable[..., Any]]

_scope: ContextVar[tuple[Replacements, set[Formula[..., Any]]]] = ContextVar("formulas", default=({}, set()))


@contextmanager
def replacing(replacements: Replacements) -> Iterator[set[Formula[..., Any]]]:
    """Adds to the replacements in force, and yields the set of formulas called meanwhile."""
    used: set[Formula[..., Any]] = set()
    token = _scope.set(({**_scope.get()[0], **replacements}, used))
    try:
        yield used
    finally:
        _scope.reset(token)
        _scope.get()[1].update(used)
