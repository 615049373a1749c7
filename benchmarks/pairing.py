"""CPU time of `compare` at ten times the tensors, where all start as ones or zeros and no name is shared.

python benchmarks/pairing.py [FEW MANY]
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import conformance


class Scene(NamedTuple):
    gradients: str = "distinct"  # or "equal", "zero", or "unrelated" between the sides
    noise: float = 0.0  # between the two sides' gradients
    is_transposed: bool = False
    is_buffer: bool = False  # for half of the tensors, which their first move tells apart


SCENES = {
    "distinct gradients": Scene(),
    "with float32's rounding": Scene(noise=2.0**-22),
    "with bf16's rounding": Scene(noise=2.0**-8),
    "transposed": Scene(noise=2.0**-22, is_transposed=True),
    "half of them buffers": Scene(is_buffer=True),
    "equal gradients": Scene("equal", noise=2.0**-22),
    "zero gradients": Scene("zero"),
    "unrelated gradients": Scene("unrelated"),
}


def record(folder: Path, count: int, scene: Scene, *, is_port: bool) -> Path:
    rng = np.random.default_rng(int(is_port and scene.gradients == "unrelated"))
    grads = rng.standard_normal((1 if scene.gradients == "equal" else count, 8, 8))
    grads = np.broadcast_to(grads * (scene.gradients != "zero"), (count, 8, 8))
    grads = (grads * (1 + is_port * scene.noise * rng.uniform(-1, 1, grads.shape))).astype(np.float32)
    start = np.zeros_like(grads)
    start[::2] = 1

    def named(stacked: np.ndarray, *, buffers: bool = False) -> dict[str, np.ndarray]:
        stacked = stacked.swapaxes(1, 2) if is_port and scene.is_transposed else stacked
        words = ("port", "scale", "shift") if is_port else ("net", "weight", "bias")
        order = np.random.default_rng(1).permutation(count) if is_port else range(count)
        chosen = (i for i in order if buffers == (scene.is_buffer and i % 2))
        return {f"{words[0]}.{i // 2}.{words[1 + i % 2]}": stacked[i] for i in chosen}

    end, settings = start - grads / 2, {"optimizer": "sgd", "lr": 0.5}
    with conformance.record(
        folder, params=named(start), buffers=named(start, buffers=True), settings=settings
    ) as run:
        run.step(loss=1.0, grads=named(grads), params=named(end), buffers=named(end, buffers=True))
    return folder


def seconds(count: int, scene: Scene) -> list[float]:
    """Without a map, and then with the one that was found, if all were paired."""
    with tempfile.TemporaryDirectory() as scratch:
        reference = record(Path(scratch, "reference"), count, scene, is_port=False)
        candidate = record(Path(scratch, "candidate"), count, scene, is_port=True)
        is_decided, spent = scene.gradients == "distinct", []
        for map in [None, candidate / "map.found.toml"][: 1 + is_decided]:
            start = time.process_time()
            result = conformance.compare(reference, candidate, map=map)
            spent.append(time.process_time() - start)
            assert all(row.ok == is_decided for row in result.rows if row.stage == "setup"), result.summary()
        return spent


def main(few: int = 2_000, many: int = 20_000) -> None:
    print(f"{few:,} against {many:,} tensors (linear is {many / few:g})")
    for label, scene in SCENES.items():
        labels = label, "  and its map passed back"
        for each, small, large in zip(labels, seconds(few, scene), seconds(many, scene), strict=False):
            print(f"{each:26} {small:5.2f} s {large:6.2f} s {large / small:5.1f}×", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
