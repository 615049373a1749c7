"""What an ordinary Python object holds, read without running any of its code."""

import argparse
import ctypes
import functools
import queue
import re
import sys
import sysconfig
import types
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np

from conformance.tensors.arrays import is_instance, loaded

# Logs and timings say what happened; training does not go on from them.
_REPORTER = re.compile(r"(logger|writer|timer|stopwatch|profiler|progress_?bar|tqdm)$", re.IGNORECASE)
PLAIN = {type(None), bool, int, float, str, bytes}
BAGS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
C_DATA = (ctypes.Array, ctypes._SimpleCData)  # what multiprocessing's Value and Array wrap


def is_plain(value: object) -> bool:
    return type(value) in PLAIN or isinstance(value, Number | str | bytes)  # the first is only faster


def attributes(value: object) -> dict[str, Any]:
    """From `__dict__` and from `__slots__`."""
    found = {}
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):  # not set yet
            found[name] = slot.__get__(value)
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    return found


def readable(value: object) -> dict[str, Any]:
    """A library's private attributes are its caches and handles, but for a tensor hung on a tensor."""
    hidden = "_" if is_installed(type(value)) else ("_pytree__", "_object__")  # the last are NNX's
    return {
        name: held
        for name, held in attributes(value).items()
        if not name.startswith(hidden) or all(is_instance(each, "torch", "Tensor") for each in (value, held))
    }


def members(value: Any) -> list[Any] | None:
    """What a collection other than a mapping holds; None for anything else."""
    if isinstance(value, np.ndarray):
        return value.ravel().tolist() if value.dtype.hasobject else None
    if isinstance(value, queue.Queue):
        return list(value.queue)
    return list(value) if isinstance(value, list | tuple | deque | set | frozenset) else None


def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def captured(value: object) -> dict[str, Any] | None:
    """What a closure, a bound method or a partial function carries; None for anything else."""
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"self": value.__self__}
    if not isinstance(value, types.FunctionType):
        return None
    found = {}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # not set yet
            found[name] = cell.cell_contents
    return {} if is_installed(value) else found


def is_closed(value: object, name: str) -> bool:
    """Code, loggers, and Python's own machinery: files, locks, threads, iterators."""
    kind = type(value)
    if isinstance(value, type | types.ModuleType):
        return True
    if any(_REPORTER.search(text) for text in (name, *(base.__name__ for base in kind.__mro__))):
        return True
    is_bag = kind in BAGS or kind.__module__ == "multiprocessing.sharedctypes"
    return not is_bag and str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


def is_lazy(value: object) -> bool:
    """A tensor of a lazy module before its first forward. Nearly every use of one raises."""
    return is_instance(value, "torch.nn.parameter", "UninitializedTensorMixin")


def is_installed(code: type | types.FunctionType) -> bool:
    """Whether it is a library's, and not the user's own."""
    file = _file_of(code.__module__)
    return "site-packages" in file or "dist-packages" in file


@functools.cache
def is_users(module: str | None) -> bool:
    """Stricter: its package is neither Python's, nor installed, nor ours."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names or package == "conformance":
        return False
    file = _file_of(package)
    return not (file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file)


def _file_of(module: str) -> str:
    return getattr(loaded(module), "__file__", None) or ""


def labelled(pairs: Iterable[tuple[object, Any]]) -> Iterator[tuple[str, Any]]:
    """A mapping's entries under names that hold in every build, as a tensor or its `id` does not."""
    for position, (key, value) in enumerate(pairs):
        parts = key if isinstance(key, tuple) else (key,)
        stable = all(isinstance(each, str) or (isinstance(each, int) and each < 1 << 32) for each in parts)
        yield ".".join(map(str, parts)) if stable else f"#{position}", value
