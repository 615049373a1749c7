"""Speed and memory of the weight checks, against the loops that people write instead.

    python benchmarks/weights.py speed          # needs PyTorch, 4 GiB of disk and 6 GiB of memory
    python benchmarks/weights.py memory [GIB]   # needs Linux, and 2.5 × GIB of disk

Files go to the temporary folder. Everything runs on one thread, from the page cache.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

import conformance
from conformance.tensors.formats.safetensors_file import write_tensors
from conformance.tensors.tensor import Array, LazyTensor, Shape

ROUNDS = 7
# Each is 1 GiB in float32. PyTorch's loops depend on the layout, as they allocate whole tensors.
LAYOUTS: dict[str, list[Shape]] = {
    "16 × [4096, 4096]": [(4096, 4096)] * 16,
    "64 × [2048, 2048]": [(2048, 2048)] * 64,
    "256 × [1024, 1024]": [(1024, 1024)] * 256,
}

# VmHWM, unlike ru_maxrss, does not inherit the parent's peak.
MEASURED_COMMAND = """
import atexit, pathlib, re, sys
from conformance.cli import main
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1], file=sys.stderr))
main()
"""


def peak_megabytes(*arguments: object, status: int = 0) -> float:
    """Of a whole `conformance` command, which has to exit with this status."""
    command = [sys.executable, "-c", MEASURED_COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return int(done.stderr) * 1024 / 1e6


def write_checkpoints(folder: Path, shapes: list[Shape]) -> tuple[Path, Path, Path]:
    """Before and after a step that moves every element, and after again in bf16."""
    rng = np.random.default_rng(0)
    before = 0.02 * rng.standard_normal(1_000_003, np.float32)
    after = before + rng.choice(np.float32([-1e-6, 1e-6]), before.size)

    def write(name: str, values: Array) -> Path:
        twice = np.concatenate([values, values])

        def read(start: int, stop: int) -> Array:
            return twice[start % values.size :][: stop - start]

        path = folder / f"{name}.safetensors"
        write_tensors(
            path, {f"w{i}": LazyTensor(shape, values.dtype, read) for i, shape in enumerate(shapes)}, {}
        )
        return path

    return write("before", before), write("after", after), write("synced", after.astype(ml_dtypes.bfloat16))


def just_read(*paths: Path) -> None:
    buffer = bytearray(1 << 19)
    for path in paths:
        with path.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def allclose_loop(before: Path, after: Path) -> None:
    from safetensors.torch import load_file

    old, new = load_file(before), load_file(after)
    found = [(old[name].allclose(new[name]), (old[name] - new[name]).abs().max().item()) for name in old]
    assert all(largest > 0 for _, largest in found)


def equal_loop(source: Path, target: Path) -> None:
    from safetensors.torch import load_file

    sent, received = load_file(source), load_file(target)
    assert all(sent[name].to(tensor.dtype).equal(tensor) for name, tensor in received.items())


def best_times(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    """They take turns, so that a busy moment costs all of them alike."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(ROUNDS):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def speed(folder: Path, label: str, shapes: list[Shape]) -> None:
    import torch

    torch.set_num_threads(1)
    before, after, synced = write_checkpoints(folder, shapes)
    seconds = best_times(
        {
            "read": lambda: just_read(before, after),
            "changed": lambda: conformance.verify_changed(before, after).assert_ok(),
            "allclose": lambda: allclose_loop(before, after),
            "synced": lambda: conformance.verify_synced(after, synced).assert_ok(),
            "equal": lambda: equal_loop(after, synced),
        }
    )
    print(f"{label}: " + ", ".join(f"{name} {value:.2f} s" for name, value in seconds.items()))
    print(f"  allclose / changed {seconds['allclose'] / seconds['changed']:5.2f}  (target: at least 8)")
    print(f"  changed / read     {seconds['changed'] / seconds['read']:5.2f}  (target: at most 3)")
    print(f"  equal / synced     {seconds['equal'] / seconds['synced']:5.2f}  (target: at least 1)")


def memory(folder: Path, gib: int) -> None:
    before, after, synced = write_checkpoints(folder, [(gib * 16384, 16384)])
    print(f"one tensor of {gib} GiB; peak resident memory of the whole command (target: under 256 MB)")
    for label, status, arguments in [
        ("changed", 0, ["changed", before, after]),
        ("synced", 0, ["synced", after, synced]),
        ("synced, wrong, with every cause tried", 1, ["synced", before, synced]),
    ]:
        print(f"  {label}: {peak_megabytes('weights', *arguments, status=status):.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("gib", nargs="?", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "memory":
            memory(Path(folder), options.gib)
        else:
            for label, shapes in LAYOUTS.items():
                speed(Path(folder), label, shapes)


if __name__ == "__main__":
    main()
