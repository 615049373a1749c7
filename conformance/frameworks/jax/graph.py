"""A step as it ran: a flat graph of primitives, with its loops unrolled and its branches decided."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntFlag, auto
from functools import cache
from itertools import count
from pathlib import Path
from types import CodeType
from typing import Any

import jax.numpy as jnp

from conformance.spec.precision import UNIT_ROUNDOFF

Mesh = tuple[tuple[Any, int], ...]  # the names and sizes of the axes that `shard_map` or `pmap` maps over

_numbers = count()
_LIBRARIES = {"jax", "jaxlib", "flax", "optax", "equinox", "conformance"}


class Source(IntFlag):
    """What a value is computed from."""

    STATE = auto()  # real arrays of the run
    DATA = auto()  # other arrays
    RANDOM = auto()
    GRADIENT = auto()


@dataclass(eq=False, repr=False)
class Node:
    """Inside a mesh, one value holds all devices' values, along leading axes."""

    op: str
    inputs: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: Any
    sources: Source
    primitive: Any = None  # none for the operations that are our own
    params: Mapping[str, Any] = field(default_factory=dict)
    mesh: Mesh = ()
    uniform: frozenset[Any] = frozenset()  # the mesh's axes along which JAX knows it to be one value
    origin: tuple[Any, ...] = ()  # tracebacks: its own, and those of the calls around it
    value: Any = None  # kept if it is an input, is fixed, or is small
    number: int = field(default_factory=lambda: next(_numbers))

    @property
    def devices(self) -> int:
        return math.prod(size for _, size in self.mesh)

    @property
    def size(self) -> int:
        """On one device."""
        return math.prod(self.shape) // self.devices

    @property
    def is_real(self) -> bool:
        return is_real(self.dtype)

    @property
    def unit(self) -> float:
        return unit_of(self.dtype) if self.is_real else 0.0

    @property
    def is_fixed(self) -> bool:
        """A draw, a mask or an index, where the last bit may decide and either way is right."""
        is_chosen = Source.RANDOM in self.sources or not self.is_real
        return self.op == "input" or (is_chosen and Source.STATE not in self.sources)


@cache
def is_real(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@cache
def unit_of(dtype: Any) -> float:
    return UNIT_ROUNDOFF.get(jnp.dtype(dtype).name, float(jnp.finfo(dtype).eps) / 2)


def ancestors(nodes: Iterable[Node], is_end: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """With the nodes themselves, in the order of computing."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if is_end(node) else node.inputs
    return sorted(found, key=lambda each: each.number)


def origin_of(node: Node, ops: Iterable[str]) -> Node:
    """What it was made from by these operations alone."""
    while node.op in ops:
        node = node.inputs[0]
    return node


@cache
def package_of(code: CodeType) -> str:
    return next((part for part in reversed(Path(code.co_filename).parts[:-1]) if part in _LIBRARIES), "")


def frames_of(node: Node) -> Iterator[tuple[CodeType, int]]:
    """Innermost first. A traceback within a jitted function ends at that function."""
    for traceback in filter(None, node.origin):
        yield from zip(*traceback.raw_frames(), strict=True)


def line_of(node: Node) -> str:
    """The nearest in the user's code, as in "model.py:12"."""
    for code, offset in frames_of(node):
        if not package_of(code) and not code.co_filename.endswith("contextlib.py"):
            line = next((line for start, end, line in code.co_lines() if start <= offset < end), 0)
            return f"{Path(code.co_filename).name}:{line}"
    return "unknown line"
