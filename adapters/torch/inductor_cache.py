"""Repairs Inductor's cache after a killed compiler.

Inductor links each library in its final place, and from then on takes that file for finished.
"""

import contextlib
import struct
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock  # PyTorch requires it

_ELF_HEADER = struct.Struct("=4s36xQ10xHH")  # the mark; the section table's place, row size and rows


@cache
def repair_cache() -> None:
    from torch._inductor.runtime.cache_dir_utils import cache_dir  # too slow for the other modes

    if sys.platform == "linux":
        discard_half_linked(Path(cache_dir()))


def discard_half_linked(folder: Path) -> None:
    for library in folder.glob("*/*.so"):
        with contextlib.suppress(OSError):  # as when another run holds the lock, and so is still linking
            if _is_whole(library):
                continue
            with FileLock(folder / "locks" / f"{library.name.partition('.')[0]}.lock", timeout=0):
                if not _is_whole(library):  # the lock's last holder may have finished it meanwhile
                    library.unlink()


def _is_whole(library: Path) -> bool:
    """The linker writes the header last, and the section table ends the file."""
    with library.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size, b"\0")
    mark, table, row_size, rows = _ELF_HEADER.unpack(header)
    return bool(mark == b"\x7fELF" and table + row_size * rows <= library.stat().st_size)
