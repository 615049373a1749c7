"""Lets a fault stand in for one formula, so that the formulas themselves need no flags."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Formula(Generic[P, R]):
    def __init__(self, original: Callable[P, R]) -> None:
        self.original = original

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        replacements, _, used = _in_force.get()
        used.add(self)
        result: R = replacements.get(self, self.original)(*args, **kwargs)
        return result


formula = Formula
Replacements = Mapping[Formula[..., Any], Callable[..., Any]]


class _InForce(NamedTuple):
    replacements: Replacements
    names: tuple[str, ...]  # of the replacements in force; an empty one for any that has no name
    used: set[Formula[..., Any]]


_UNCHANGED = _InForce({}, (), set())
_in_force = ContextVar("formulas", default=_UNCHANGED)


@contextmanager
def replacing(replacements: Replacements, name: str = "") -> Iterator[set[Formula[..., Any]]]:
    """Adds to the replacements in force, and yields the set of formulas called meanwhile."""
    outer = _in_force.get()
    inner = _InForce(
        {**outer.replacements, **replacements}, outer.names + (name,) * bool(replacements), set()
    )
    token = _in_force.set(inner)
    try:
        yield inner.used
    finally:
        _in_force.reset(token)
        outer.used.update(inner.used)


def replacements_in_force() -> tuple[str, ...]:
    return _in_force.get().names
