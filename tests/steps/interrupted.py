"""Writes into many folders, each from a fork that is killed or runs out of disk.

    python interrupted.py kill|fill record|copy FOLDER COUNT

FOLDER holds the recordings `old` and `new`. Each trial starts as a copy of `old`, and is to become `new`.
"""

import os
import random
import resource
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from by_hand import train

from conformance.errors import InputError
from conformance.steps.recording import writer as writing
from conformance.tensors.formats import safetensors_file

WATCHED = {writing.__file__, safetensors_file.__file__}


def record(folder, _):
    train(folder, lr=0.02, steps=3)
    train(folder / "float64", dtype=np.float64, steps=1)


def copy(folder, new):
    writing.copy_recording(new, folder)


def count_lines(write, kill_at=None):
    """Counts the lines run in the files that touch the disk. A kill at one of them repeats exactly."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        if lines == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename in WATCHED else None

    sys.settrace(trace)
    write()
    sys.settrace(None)
    return lines


def kill(write, share, lines):
    count_lines(write, kill_at=1 + int(share * lines))


def fill(write, share, _):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * 4000),) * 2)
    with suppress(InputError):
        write()


def main(mishap, writer, root, count):
    def trial(name):
        folder = shutil.copytree(root / "old", root / "trials" / name)
        return lambda: writer(folder, root / "new")

    lines, chance = count_lines(trial("undisturbed")), random.Random(0)
    for index in range(count):
        write, share = trial(str(index)), (index + chance.random()) / count
        if not (child := os.fork()):
            mishap(write, share, lines)
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code == (-signal.SIGKILL if mishap is kill else 0)


if __name__ == "__main__":
    main(globals()[sys.argv[1]], globals()[sys.argv[2]], Path(sys.argv[3]), int(sys.argv[4]))
