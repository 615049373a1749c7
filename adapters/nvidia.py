"""What the driver says about itself; no framework reports it."""

import subprocess


def driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
        return done.stdout.split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return "unknown"
