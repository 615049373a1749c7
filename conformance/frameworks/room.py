"""How much memory this process can still take."""

from contextlib import suppress
from pathlib import Path

import psutil

_GROUP = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """A container's limit and `ulimit -v` end a process long before the machine is full."""
    process = psutil.Process()
    used, room = process.memory_info(), [psutil.virtual_memory().available]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # there is none, or it says "max"
            room.append(int((_GROUP / file).read_text("ascii")) - used.rss)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(limit - used.vms)
    return max(int(min(room)), 0)
