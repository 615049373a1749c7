"""What the host is, and how many pieces it can run at once."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import psutil

# In MiB, for one piece. A distributed mode has four workers, each with a framework and a context on the GPU.
MEMORY, GPU_MEMORY = 8 * 1024, 6 * 1024


def pieces_at_once(device: str) -> int:
    """A piece keeps two cores busy: one takes the steps, and one judges them."""
    limits = [cores() // 2, psutil.virtual_memory().available // 2**20 // MEMORY]
    if device.startswith("cuda"):
        # CUDA may number the GPUs in another way, so the fullest one decides.
        gpus = nvidia_smi("--query-gpu=compute_mode,memory.free", "--format=csv,noheader,nounits")
        for mode, _, free in (line.partition(", ") for line in gpus.splitlines()):
            if mode != "Default":  # it admits one process at most
                limits.append(1)
            elif free.isdigit():
                limits.append(int(free) // GPU_MEMORY)
    return max(min(limits), 1)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def description(site: Path) -> str:
    def listed(found: list[metadata.Distribution]) -> str:
        return "\n".join(sorted({f"{each.name} {each.version}" for each in found}, key=str.lower))

    everything = list(metadata.distributions())
    brought = [each for each in everything if each.locate_file("") == site]
    sections = {
        "Machine": f"{platform.platform()}, Python {platform.python_version()}, {cores()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "GPUs": nvidia_smi() or "nvidia-smi is missing, or lists none",
        "Packages taken from the pack": listed(brought),
        "The host's packages": listed([each for each in everything if each not in brought]),
    }
    return "\n".join(f"# {title}\n{text}\n" for title, text in sections.items())


def nvidia_smi(*arguments: str) -> str:
    try:
        return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=15).strip()
    except (OSError, subprocess.SubprocessError):
        return ""
