"""Ways to break a framework from outside. Nothing here knows of the package under test."""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple


class Patch(NamedTuple):
    apply: Callable  # takes pytest's monkeypatch
    case: str
    stage: str
    cause: str | None  # how its diagnosis starts; None for a bug that the catalogue does not have


def around(owner, name, wrapper):
    """`wrapper` gets the original function first, and then its arguments."""

    def apply(monkeypatch):
        original = getattr(owner, name)
        wrapped = wraps(original, updated=())(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        monkeypatch.setattr(owner, name, wrapped)

    return apply


def instead(owner, name, replacement):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, replacement)


def after_init(cls, change):
    def init(original, self, *args, **kwargs):
        original(self, *args, **kwargs)
        change(self)

    return around(cls, "__init__", init)


def assert_caught(result, patch):
    assert (result.status, result.stage) == ("fail", patch.stage), (result.message, result.failures[:1])
    if patch.cause is None:
        assert result.diagnosis == ()
    else:
        assert any(cause.startswith(patch.cause) for cause in result.diagnosis), result.diagnosis
