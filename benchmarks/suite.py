"""What a run costs, as ratios within this one run of the script. It starts from empty caches of its own.

python benchmarks/suite.py [floor-torch] [floor-jax] [inductor] [help] [scaling]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

FLOOR = Path(__file__).resolve().with_name("floor.py")
COMMAND = str(Path(sys.executable).with_name("conformance"))


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # with the workers'
    megabytes: float  # of the largest process


def cost(*command: object, repeats: int = 1) -> Cost:
    """The quickest of some runs of a whole process."""

    def once() -> Cost:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode == 0, f"{command} exited with {process.returncode}"
        unit = 1 if sys.platform == "darwin" else 1024
        return Cost(
            time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6
        )

    return min(once() for _ in range(repeats))


def against_floor(backend: str, repeats: int) -> None:
    run = (COMMAND, "run", backend, "-k", "not kernel/")  # those few large cases would hide the cost per case
    cold, warm = cost(*run), cost(*run, repeats=repeats)
    floor = cost(sys.executable, FLOOR, backend, repeats=repeats)
    cases = Path("results", f"{backend}-cpu", "results.jsonl").read_bytes().count(b"\n")
    print(f"conformance run {backend}, {cases} cases")
    for label, each in {"floor": floor, "warm": warm, "cold": cold}.items():
        print(f"  {label}: {1000 * each.seconds / cases:.0f} ms per case")
    print(f"  warm / floor: {warm.seconds / floor.seconds:.2f} (target: at most 2)")
    print(f"  warm / floor in CPU time: {warm.cpu_seconds / floor.cpu_seconds:.2f}")
    print(f"  cold / warm in CPU time: {cold.cpu_seconds / warm.cpu_seconds:.1f}")
    print(f"  cold / warm: {cold.seconds / warm.seconds:.1f}" + " (target: at least 3)" * (backend == "jax"))


def inductor() -> None:
    run = partial(
        cost, COMMAND, "run", "torch", "--mode", "compiled", "-k", "adamw/mlp or model/resnet or model/gpt"
    )
    print(f"Inductor, first run / second: {run().seconds / run().seconds:.1f} (target: at least 3)")


def help_() -> None:
    ours, numpy = cost(COMMAND, "--help", repeats=15), cost(sys.executable, "-c", "import numpy", repeats=15)
    print(f"conformance --help / import numpy: {ours.seconds / numpy.seconds:.2f} (target: at most 2)")


def scaling() -> None:
    few, many = (
        cost(COMMAND, "run", "numpy", "-k", "adamw/ and not scaler", "--seeds", n) for n in (10, 100)
    )
    print(f"ten times the cases: {many.seconds / few.seconds:.1f} × the time, ", end="")
    print(f"{many.megabytes / few.megabytes:.2f} × the memory ({many.megabytes:.0f} MB)")


BENCHMARKS: dict[str, Callable[[], None]] = {
    "floor-torch": partial(against_floor, "torch", repeats=3),
    "floor-jax": partial(against_floor, "jax", repeats=1),
    "inductor": inductor,
    "help": help_,
    "scaling": scaling,
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= BENCHMARKS.keys():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
        for name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[name]()
