"""Puts back the Python state that a user's function can reach: caches, counters, lists and generators."""

import io
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from conformance.frameworks import objects, restoring
from conformance.tensors.loaded import is_instance

_ATOMS = {int, float, bool, str, bytes, type(None)}
_LARGEST_ARRAY = 1 << 24  # bytes; a larger one is data, not state


@contextmanager
def rolled_back(*roots: object) -> Iterator[list[Any]]:
    """Yields all that the roots reach. What acts on the world, as loggers and loaders do, is left be."""
    found: dict[int, Any] = {}
    pending = list(roots)
    with ExitStack() as stack:
        while pending:
            node = pending.pop()
            if type(node) not in _ATOMS and id(node) not in found:
                found[id(node)] = node
                pending += _visit(node, stack.callback)
        yield list(found.values())


def iterators_of(function: Any, outer: frozenset[CodeType] = frozenset()) -> Iterator[str]:
    """Those that it names, or a function that it names does. What is drawn from one cannot be put back."""
    given = objects.captured(function) or {}
    if type(function) is partial:
        given |= {f"argument {number}": x for number, x in enumerate(function.args, 1)} | function.keywords
    code = getattr(function, "__code__", None)
    if code in outer or (code and not _is_users(function.__module__)):
        return
    names = set(_named_in(code)) if code else set()
    given |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    holders = [objects.attributes(each) for each in given.values() if _is_users(type(each).__module__)]
    given |= {name: held[name] for held in holders for name in names & held.keys()}
    for name, value in given.items():
        if (
            issubclass(type(value), Iterator)
            and not issubclass(type(value), io.IOBase)
            and not _holds_state(value)
        ):
            yield name
        elif type(value) in (FunctionType, MethodType, partial):
            yield from iterators_of(value, outer | {code} if code else outer)


def _visit(node: Any, later: Callable[..., object]) -> Iterator[object]:
    """Schedules the node's undoing, and yields what it holds."""
    kind = type(node)  # isinstance would wake a lazy proxy
    is_data = issubclass(kind, np.ndarray) and node.nbytes > _LARGEST_ARRAY
    if not is_data and (undo := restoring.of_contents(node)):
        later(undo)
    if issubclass(kind, dict):
        yield from node.values()
    elif issubclass(kind, list | tuple | set | deque):
        yield from node
    elif kind is CellType:
        yield from _attributes(node, ["cell_contents"], later)
    elif kind is FunctionType:
        yield from _function(node, later)
    elif kind is MethodType:
        yield from (node.__self__, node.__func__)
    elif kind is partial:
        yield from (node.func, node.args, node.keywords)
    elif kind in (staticmethod, classmethod, property):
        yield node.fget if kind is property else node.__func__
    elif kind is ModuleType and _is_users(node.__name__):
        yield from _names(vars(node), _plain(vars(node)), later)
    elif issubclass(kind, type) and _is_users(node.__module__):
        later(_drop_new_attributes, node, set(vars(node)))
        yield from (*node.__bases__, *_attributes(node, _plain(vars(node)), later))
        yield from (vars(node).get("__call__"), vars(node).get("__next__"))
    if _holds_state(node):
        later(restoring.of_attributes(node))
        yield from (kind, *objects.attributes(node).values())


def _function(function: FunctionType, later: Callable[..., object]) -> Iterator[object]:
    yield getattr(function, "__wrapped__", None)
    if _is_users(function.__globals__.get("__name__")):
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
        names = list(_named_in(function.__code__))
        yield from (*_names(function.__globals__, names, later), *map(sys.modules.get, names))  # and imports


def _named_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _named_in(inner))


def _names(scope: dict[str, Any], names: list[str], later: Callable[..., object]) -> Iterable[object]:
    was = {name: scope[name] for name in names if name in scope}
    for name in set(names) - was.keys():
        later(scope.pop, name, None)
    later(scope.update, was)
    return was.values()


def _attributes(node: object, names: Iterable[str], later: Callable[..., object]) -> Iterator[object]:
    def read(name: str) -> object:
        return vars(node)[name] if isinstance(node, type) else getattr(node, name)

    def put_back(name: str, was: object) -> None:
        if read(name) is not was:
            setattr(node, name, was)

    for name in names:
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            later(put_back, name, was := read(name))
            yield was


def _drop_new_attributes(kind: type, old: set[str]) -> None:
    for name in _plain(vars(kind).keys() - old):
        delattr(kind, name)


def _plain(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("__")]


def _holds_state(node: object) -> bool:
    kind = type(node)
    if issubclass(kind, type):
        return False
    if _is_users(kind.__module__) or kind in objects.BAGS:
        return True
    if is_instance(node, "torch.nn", "Module"):
        return True
    # What is built on PyTorch may cache tensors. But half of a loader's position, put back, would hang it.
    is_apart = (
        is_instance(node, "torch", "Tensor") or hasattr(kind, "__next__") or objects.is_closed(node, "")
    )
    return not is_apart and any(_uses_torch(base.__module__) for base in kind.__mro__)


def _uses_torch(module: str) -> bool:
    package = str(module).partition(".")[0]
    imports_it = "torch" in getattr(sys.modules.get(module), "__dict__", ())
    return package == "torch" or (imports_it and package != "conformance")


@cache
def _is_users(module: str | None) -> bool:
    """Neither Python's, nor installed, nor ours."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names or package == "conformance":
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not (file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file)
