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
TARGETS = {("cold run", "cold floor"): 2, ("cold run", "warm floor"): 2, ("warm run", "warm floor"): 1.2}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # with the workers' and the judges'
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
    commands = {"floor": (sys.executable, FLOOR, backend), "run": run}
    costs = {}
    for name, command in commands.items():
        os.environ["XDG_CACHE_HOME"] = str(Path(f"{backend}-{name}").absolute())  # so that each starts cold
        costs[f"cold {name}"], costs[f"warm {name}"] = cost(*command), cost(*command, repeats=repeats)
    cases = Path("results", f"{backend}-cpu", "results.jsonl").read_bytes().count(b"\n")
    print(f"conformance run {backend}, {cases} cases")
    for label, (seconds, cpu_seconds, _) in costs.items():
        print(f"  {label}: {1000 * seconds / cases:.0f} ms per case (CPU: {1000 * cpu_seconds / cases:.0f})")
    for (ours, floor), target in TARGETS.items():
        ratio = costs[ours].seconds / costs[floor].seconds
        print(f"  {ours} / {floor}: {ratio:.2f} (target: at most {target})")
    gain = costs["cold run"].seconds / costs["warm run"].seconds
    print(f"  cold run / warm run: {gain:.1f}" + " (target: at least 3)" * (backend == "jax"))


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
