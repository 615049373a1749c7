"""A dry run of a pickle, which measures what it would build.

The unpickler allocates whatever a length or a memo index asks for, and hashes a key to any depth,
until the interpreter crashes.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from conformance.errors import InputError
from conformance.tensors.tensor import MAX_NESTING

MAX_OPERATIONS = 5_000_000  # a checkpoint of 100,000 tensors; the dry run takes seconds to get there
_IN_PLACE = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD", "READONLY_BUFFER"}
_TOO_LONG = f"a pickle that unfolds to more than {MAX_OPERATIONS:,} operations"


class _Operation(NamedTuple):
    name: str  # PUT and GET stand for all their widths
    read_argument: Callable[[IO[bytes]], Any] | None
    is_marked: bool  # it takes all that lies above the last mark
    takes: int  # from the stack, besides those
    gives: bool


def _describe(operation: pickletools.OpcodeInfo) -> _Operation:
    name, before = operation.name, operation.stack_before
    is_marked = pickletools.markobject in before
    return _Operation(
        name[-3:] if name.endswith(("PUT", "GET")) else name,
        operation.arg.reader if operation.arg else None,
        is_marked,
        before.index(pickletools.markobject) if is_marked else len(before),
        bool(operation.stack_after),
    )


# Not pickletools.genops, which asks the system for the file's position at every operation.
_OPERATIONS = {each.code.encode("latin1"): _describe(each) for each in pickletools.opcodes}


@dataclass(slots=True)
class _Extent:
    """Stands for an object on the unpickler's stack."""

    depth: int = 0
    operations: int = 1  # a shared part counts each time, as a walk meets it each time

    def add(self, parts: list["_Extent"]) -> None:
        for part in parts:
            self.depth = max(self.depth, part.depth + 1)
            self.operations += part.operations
        if self.depth > MAX_NESTING:
            raise InputError(f"nested more than {MAX_NESTING} deep")
        if self.operations > MAX_OPERATIONS:
            raise InputError(_TOO_LONG)


def check_limits(stream: IO[bytes]) -> None:
    """Leaves the stream where it was. Damage raises anything, as it does in the unpickler."""
    start = stream.tell()
    stack: list[_Extent] = []
    marks: list[int] = []
    memo: dict[object, _Extent] = {}
    for count in range(MAX_OPERATIONS):
        if (code := stream.read(1)) not in _OPERATIONS:
            raise ValueError(f"{code!r} is no operation" if code else "it ends too soon")
        name, read_argument, is_marked, takes, gives = _OPERATIONS[code]
        argument = read_argument(stream) if read_argument else None
        if name == "MARK":
            marks.append(len(stack))
        elif name in ("MEMOIZE", "PUT"):
            if argument is not None and argument > count + 1:
                raise ValueError("a memo index is out of range")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("DUP", "GET"):
            stack.append(stack[-1] if argument is None else memo[argument])
        elif name == "STOP":
            stream.seek(start)
            return
        elif takes or is_marked:
            first = (marks.pop() if is_marked else len(stack)) - takes
            parts, stack[first:] = stack[first:], []
            if gives:
                stack.append(parts.pop(0) if name in _IN_PLACE else _Extent())
                stack[-1].add(parts)
        elif gives:
            stack.append(_Extent())
    raise InputError(_TOO_LONG)
