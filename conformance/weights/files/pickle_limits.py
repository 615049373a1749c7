"""A dry run of a pickle, which measures what it would build.

The unpickler allocates whatever a length or a memo index asks for, and hashes a key to any depth,
until the interpreter crashes.
"""

import pickletools
from dataclasses import dataclass
from typing import IO

from conformance.errors import InputError
from conformance.weights.trees import MAX_DEPTH

MAX_OPERATIONS = 50_000_000
_IN_PLACE = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD", "READONLY_BUFFER"}


@dataclass(slots=True)
class _Extent:
    """Stands for an object on the unpickler's stack."""

    depth: int = 0
    operations: int = 1  # a shared part counts each time, as a walk meets it each time

    def add(self, parts: list["_Extent"]) -> None:
        for part in parts:
            self.depth = max(self.depth, part.depth + 1)
            self.operations += part.operations
        if self.depth > MAX_DEPTH:
            raise InputError(f"nested more than {MAX_DEPTH} deep")
        _check_count(self.operations)


def check_limits(stream: IO[bytes]) -> None:
    """Leaves the stream where it was. Damage raises anything, as it does in the unpickler."""
    start = stream.tell()
    stack: list[_Extent] = []
    marks: list[int] = []
    memo: dict[object, _Extent] = {}
    for count, (operation, argument, _) in enumerate(pickletools.genops(stream)):
        _check_count(count)
        name, takes = operation.name, operation.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            if isinstance(argument, int) and argument > count + 1:
                raise ValueError("a memo index is out of range")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name == "DUP" or name.endswith("GET"):
            stack.append(stack[-1] if argument is None else memo[argument])
        else:
            is_marked = pickletools.markobject in takes
            first = (
                marks.pop() - takes.index(pickletools.markobject) if is_marked else len(stack) - len(takes)
            )
            parts, stack[first:] = stack[first:], []
            if operation.stack_after:
                stack.append(parts.pop(0) if name in _IN_PLACE else _Extent())
                stack[-1].add(parts)
    stream.seek(start)


def _check_count(operations: int) -> None:
    if operations > MAX_OPERATIONS:
        raise InputError(f"a pickle that unfolds to more than {MAX_OPERATIONS:,} operations")
