"""The oracle's own formulas in an array library's arithmetic."""

import importlib
import json
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from conformance.adapter import Adapter, InputError, Mode, Unsupported
from conformance.oracle.arithmetic import Arithmetic, to_numpy
from conformance.oracle.step import train_step
from conformance.spec import Batch, Case, State, StepResult, features


class ArrayTrainer:
    def __init__(self, case: Case, mode: str, device: str, namespace: str = "numpy") -> None:
        if case.precision not in ("float32", "float64"):
            raise Unsupported(f"the array API standard has no {case.precision}")
        if features(case) & {"case.layout", "resume.layout"}:
            raise Unsupported("the array API standard has no memory layouts")
        self._case = case
        self._arithmetic = Arithmetic(_namespace(namespace), case.precision)
        if to_numpy(self._arithmetic.value(0.0)).dtype != case.precision:
            raise Unsupported(f"{namespace} has no {case.precision} as it is configured")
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
        whole = {"params": state.params, "buffers": state.buffers, "averages": state.averages}
        for name, arrays in (whole | state.slots).items():
            np.savez(folder / f"{name}.npz", **arrays)  # type: ignore[arg-type]
        (folder / "counters.json").write_text(json.dumps(state.counters))

    def load(self, folder: Path) -> None:
        files = {path.stem: dict(np.load(path)) for path in folder.glob("*.npz")}
        counters = json.loads((folder / "counters.json").read_text())
        params, buffers, averages = map(files.pop, ("params", "buffers", "averages"))
        self._state = State(params, buffers, files, counters, averages=averages)


ADAPTER = Adapter(
    name="numpy",
    build=ArrayTrainer,
    supports=("*",),
    packages=("numpy",),
    note="runs the oracle's formulas, so it tests only the array library's arithmetic",
)


def for_namespace(name: str) -> Adapter:
    """The backend `array_api:NAME`, where NAME is a module that follows the standard."""
    if not name:
        raise InputError("name a namespace, as in array_api:jax.numpy")

    def open_device(device: str) -> str:
        _namespace(name)
        return ADAPTER.open_device(device)

    return replace(
        ADAPTER,
        name=f"array_api:{name}",
        build=partial(ArrayTrainer, namespace=name),
        packages=tuple(dict.fromkeys(metadata.packages_distributions().get(name.partition(".")[0], ()))),
        modes=(Mode("eager", {"JAX_PLATFORMS": "cpu"}),),  # or jax.numpy takes a GPU if it finds one
        open_device=open_device,
    )


@cache
def _namespace(name: str) -> Any:
    """With array-api-compat's wrapper, where the library needs one."""
    module = importlib.import_module(name)
    try:
        return array_namespace(module.asarray([0.0]))
    except (AttributeError, TypeError):
        raise InputError(f"{name} is no array API namespace") from None
