"""Time and memory of `conformance compare` at ten times the parameters. Needs Linux and 2 GB of disk.

The recordings are two AdamW steps. The candidate has other names and transposed weights, as a port does.
"""

import resource
import tempfile
from pathlib import Path

import numpy as np
from weights import peak_megabytes

import conformance
from conformance.tensors.tensor import Shape

ROUNDS = 2
BASE = "one layer of 4,096 × 1,024"  # as large as the window that a transpose reads ahead
MODELS: dict[str, list[Shape]] = {
    BASE: [(4096, 1024)],
    "10 times the layers": [(4096, 1024)] * 10,
    "10 times the size": [(40960, 1024)],
}
RATE, DECAY = 1e-3, 0.1


def record_steps(folder: Path, shapes: list[Shape], *, is_port: bool) -> Path:
    rng = np.random.default_rng(0)

    def draw() -> list[np.ndarray]:
        return [rng.random(each, np.float32) - 0.5 for shape in shapes for each in (shape, shape[:1])]

    def named(arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        return {f"{'port' if is_port else 'net'}.{i}": x.T if is_port else x for i, x in enumerate(arrays)}

    weights = draw()
    moments = [(np.zeros_like(w), np.zeros_like(w)) for w in weights]
    settings = {"optimizer": "adamw", "lr": RATE, "weight_decay": DECAY}
    with conformance.record(folder, params=named(weights), settings=settings) as run:
        for t in (1, 2):
            grads = draw()
            for w, g, (m, v) in zip(weights, grads, moments, strict=True):
                m += 0.1 * (g - m)
                v += 0.001 * (g * g - v)
                move = RATE * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
                # They round differently. Equal bits would need no replay.
                w[...] = w - (move + RATE * DECAY * w) if is_port else w * (1 - RATE * DECAY) - move
            run.step(loss=1.0, grads=named(grads), params=named(weights))
    return folder


def measure(*arguments: object) -> tuple[float, float]:
    """CPU seconds and peak megabytes of the whole command, which has to pass."""

    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start = spent()
    peak = peak_megabytes(*arguments)
    return spent() - start, peak


def cost(shapes: list[Shape]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        reference = record_steps(Path(scratch, "reference"), shapes, is_port=False)
        candidate = record_steps(Path(scratch, "candidate"), shapes, is_port=True)
        return min(measure("compare", reference, candidate) for _ in range(ROUNDS))


def main() -> None:
    # Start-up would hide growth, so it is taken off.
    start_up, _ = cost([(2, 3)])
    print(f"start-up: {start_up:.2f} s of CPU time, left out below")
    costs = {}
    for label, shapes in MODELS.items():
        seconds, peak = costs[label] = cost(shapes)
        print(f"{label}: {seconds - start_up:.2f} s, {peak:.0f} MB")
        if label != BASE:
            print(f"  time   {(seconds - start_up) / (costs[BASE][0] - start_up):5.2f}×  (linear is 10)")
            print(f"  memory {peak / costs[BASE][1]:5.2f}×  (flat is 1)")


if __name__ == "__main__":
    main()
