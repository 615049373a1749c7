"""Puts back the Python state that a user's function can reach: caches, counters, lists and generators."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from conformance.frameworks import objects, restoring
from conformance.tensors.arrays import is_instance, loaded

_LARGEST_ARRAY = 1 << 24  # bytes; a larger one is data, not state


@contextmanager
def rolled_back(*roots: object) -> Iterator[list[Any]]:
    """Yields all that the roots reach. What acts on the world, as loggers and loaders do, is left be."""
    found: dict[int, Any] = {}
    pending = list(roots)
    with ExitStack() as stack:
        while pending:
            node = pending.pop()
            if type(node) not in objects.PLAIN and id(node) not in found:
                found[id(node)] = node
                pending += _visit(node, stack.callback)
        yield list(found.values())


def iterators_of(function: Any, outer: frozenset[CodeType] = frozenset()) -> Iterator[str]:
    """Those that it names, or a function that it names does. What is drawn from one cannot be put back."""
    given = objects.captured(function) or {}
    if type(function) is partial:
        given |= {f"argument {number}": x for number, x in enumerate(function.args, 1)} | function.keywords
    code = getattr(function, "__code__", None)
    if code in outer or (code and not objects.is_users(function.__module__)):
        return
    names = set(_named_in(code)) if code else set()
    given |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    holders = [objects.attributes(each) for each in given.values() if objects.is_users(type(each).__module__)]
    given |= {name: held[name] for held in holders for name in names & held.keys()}
    for name, value in given.items():
        is_iterator = issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)
        if is_iterator and not _holds_state(value):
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
        with suppress(ValueError):  # it is empty
            yield node.cell_contents
            later(setattr, node, "cell_contents", node.cell_contents)
    elif kind is FunctionType:
        yield from _function(node, later)
    elif kind is MethodType:
        yield from (node.__self__, node.__func__)
    elif kind is partial:
        yield from (node.func, node.args, node.keywords)
    elif kind in (staticmethod, classmethod, property):
        yield node.fget if kind is property else node.__func__
    elif kind is ModuleType and objects.is_users(node.__name__):
        yield from _globals(vars(node), list(_own(node)), later)
    elif issubclass(kind, type) and objects.is_users(node.__module__):
        later(restoring.of_attributes(node, _own))
        yield from (*node.__bases__, *_own(node).values())
        yield from (vars(node).get("__call__"), vars(node).get("__next__"))
    if _holds_state(node):
        later(restoring.of_attributes(node))
        yield from (kind, *objects.attributes(node).values())


def _function(function: FunctionType, later: Callable[..., object]) -> Iterator[object]:
    yield getattr(function, "__wrapped__", None)
    if objects.is_users(function.__globals__.get("__name__")):
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
        names = list(_named_in(function.__code__))
        yield from (*_globals(function.__globals__, names, later), *map(loaded, names))  # and imports


def _named_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _named_in(inner))


def _globals(scope: dict[str, Any], names: list[str], later: Callable[..., object]) -> Iterable[object]:
    def read() -> dict[str, Any]:
        return {name: scope[name] for name in names if name in scope}

    later(restoring.of_entries(scope, read))
    return read().values()


def _own(namespace: type | ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(namespace).items() if not name.startswith("__")}


def _holds_state(node: object) -> bool:
    kind = type(node)
    if issubclass(kind, type):
        return False
    if objects.is_users(kind.__module__) or kind in objects.BAGS or is_instance(node, "torch.nn", "Module"):
        return True
    if any(str(base.__module__).startswith("flax.nnx") for base in kind.__mro__):
        return True
    # What is built on PyTorch may cache tensors. But half of a loader's position, put back, would hang it.
    is_apart = (
        is_instance(node, "torch", "Tensor") or hasattr(kind, "__next__") or objects.is_closed(node, "")
    )
    return not is_apart and any(_uses_torch(base.__module__) for base in kind.__mro__)


def _uses_torch(module: str) -> bool:
    package = str(module).partition(".")[0]
    imports_it = "torch" in getattr(loaded(module), "__dict__", ())
    return package == "torch" or (imports_it and package != "conformance")
