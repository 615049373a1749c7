"""The PyTorch adapter, whose rank 1 misbehaves on the cases that the environment variable UNRULY names.

For each case, every rank leaves a note of itself in the folder UNRULY_NOTES.
"""

import json
import os
import signal
import subprocess
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from conformance.adapters.torch import ADAPTER as TORCH


def open_device(device):
    import_module("conformance.adapters.torch.modes")  # now, so that a short timeout need not cover it
    return TORCH.open_device(device)


def build(case, mode, device):
    trainer, rank = TORCH.build(case, mode, device), int(os.environ["RANK"])
    launcher = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1]
    note = {
        "case": case.name,
        "rank": rank,
        "worker": os.getpid(),
        "family": [os.getpid(), os.getppid(), int(launcher)],
        "sockets": subprocess.run(["ss", "-ltnpH"], capture_output=True, text=True, check=True).stdout,
    }
    Path(os.environ["UNRULY_NOTES"], f"{time.time_ns()}-{rank}.json").write_text(json.dumps(note))
    match rank, json.loads(os.environ.get("UNRULY", "{}")).get(case.name):
        case 1, "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case 1, "hang":
            time.sleep(600)
        case _, "raise everywhere":
            raise RuntimeError("kernel not found")
    return trainer


ADAPTER = replace(TORCH, build=build, open_device=open_device)
