"""The oracle's own formulas in an array library's arithmetic."""

import json
from pathlib import Path

import numpy as np

from conformance.adapter import Adapter, Unsupported
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.step import train_step
from conformance.spec import Batch, Case, State, StepResult


class ArrayTrainer:
    def __init__(self, case: Case, mode: str, device: str) -> None:
        if case.precision not in ("float32", "float64"):
            raise Unsupported(f"the array API standard has no {case.precision}")
        if "contiguous" not in {case.layout} & {case.resume.layout if case.resume else "contiguous"}:
            raise Unsupported("the array API standard has no memory layouts")
        self._case = case
        self._arithmetic = Arithmetic(dtype=case.precision)
        self._state = State({})

    def set_state(self, state: State) -> None:
        self._state = state  # no formula writes in place, so nothing needs copying

    def get_state(self) -> State:
        return self._state

    def train_step(self, batch: Batch) -> StepResult:
        (step,) = train_step(self._case, [self._state], batch, self._arithmetic)
        self._state = step.state
        return step.result

    def save(self, folder: Path) -> None:
        state = self._state
        for name, arrays in {"params": state.params, "buffers": state.buffers, **state.slots}.items():
            np.savez(folder / f"{name}.npz", **arrays)  # type: ignore[arg-type]
        (folder / "counters.json").write_text(json.dumps(state.counters))

    def load(self, folder: Path) -> None:
        files = {path.stem: dict(np.load(path)) for path in folder.glob("*.npz")}
        counters = json.loads((folder / "counters.json").read_text())
        self._state = State(files.pop("params"), files.pop("buffers"), files, counters)


ADAPTER = Adapter(
    name="numpy",
    build=ArrayTrainer,
    packages=("numpy",),
    note="runs the oracle's formulas, so it tests only the array library's arithmetic",
)
