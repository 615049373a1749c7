"""Speed and memory of the weight checks, against the loops that people write instead.

    python benchmarks/weights.py speed          # needs PyTorch, 4 GiB of disk and 6 GiB of memory
    python benchmarks/weights.py memory [GIB]   # needs Linux, and 2.5 × GIB of disk
    python benchmarks/weights.py patterns       # a map with an `ignore` pattern for each tensor

Files go to the temporary folder, and are read from the page cache. The loops run on one thread and on all.
"""

import argparse
import math
import os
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


def allclose_loop(before: Path, after: Path, threads: int) -> None:
    import torch
    from safetensors.torch import load_file

    torch.set_num_threads(threads)
    old, new = load_file(before), load_file(after)
    found = [(old[name].allclose(new[name]), (old[name] - new[name]).abs().max().item()) for name in old]
    assert all(largest > 0 for _, largest in found)


def equal_loop(source: Path, target: Path, threads: int) -> None:
    import torch
    from safetensors.torch import load_file

    torch.set_num_threads(threads)
    sent, received = load_file(source), load_file(target)
    assert all(sent[name].to(tensor.dtype).equal(tensor) for name, tensor in received.items())


def best_times(contenders: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """They take turns, so that a busy moment costs all of them alike."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def speed(folder: Path, label: str, shapes: list[Shape]) -> None:
    (before, after, synced), cores = write_checkpoints(folder, shapes), os.cpu_count() or 1
    seconds = best_times(
        {
            "read for changed": lambda: just_read(before, after),
            "changed": lambda: conformance.verify_changed(before, after).assert_ok(),
            "allclose": lambda: allclose_loop(before, after, 1),
            "threaded allclose": lambda: allclose_loop(before, after, cores),
            "read for synced": lambda: just_read(after, synced),
            "synced": lambda: conformance.verify_synced(after, synced).assert_ok(),
            "equal": lambda: equal_loop(after, synced, 1),
            "threaded equal": lambda: equal_loop(after, synced, cores),
        }
    )
    print(f"{label}: " + ", ".join(f"{name} {value:.3f} s" for name, value in seconds.items()))
    for first, second, target in [
        ("allclose", "changed", "at least 8"),
        ("threaded allclose", "changed", "at least 8"),
        ("equal", "synced", "at least 2"),
        ("threaded equal", "synced", "at least 2"),
        ("changed", "read for changed", "at most 1.5"),
        ("synced", "read for synced", "at most 1.5"),
    ]:
        print(f"  {first} / {second}: {seconds[first] / seconds[second]:.2f} (target: {target})")


def patterns() -> None:
    """Each tensor has its own pattern, with a star at the end, at the start or nowhere."""

    def check(count: int) -> Callable[[], object]:
        names = [f"layers.{index // 100}.experts.{index % 100}.mask" for index in range(count)]
        ignore = [(f"{name[:-2]}*", f"*{name[2:]}", name)[index % 3] for index, name in enumerate(names)]
        source, target = (dict.fromkeys([*each, "w"], np.ones(2)) for each in (names, ()))
        return lambda: conformance.verify_synced(source, target, map={"ignore": ignore}).rows

    seconds = best_times({"few": check(2_000), "many": check(20_000)}, rounds=2)
    ratio = seconds["many"] / seconds["few"]
    print(f"20,000 patterns and tensors take {seconds['many']:.1f} s, {ratio:.1f} times as long as 2,000")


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
    parser.add_argument("what", choices=["speed", "memory", "patterns"])
    parser.add_argument("gib", nargs="?", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "memory":
            memory(Path(folder), options.gib)
        elif options.what == "patterns":
            patterns()
        else:
            for label, shapes in LAYOUTS.items():
                speed(Path(folder), label, shapes)


if __name__ == "__main__":
    main()
