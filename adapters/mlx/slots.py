"""Where MLX's optimizers keep the spec's slots."""

from functools import reduce
from operator import getitem
from typing import Any

import mlx.core as mx

from conformance.adapter import Unsupported
from conformance.spec import Array

from .arrays import Axes, to_mlx, to_numpy
from .optim import Optimizer

_KEYS = {
    "momentum_buffer": "v",
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "exp_inf": "v",
    "sum": "v",
    "square_avg": "v",
    "acc_delta": "u",
    "variance": "exp_avg_sq",
    "row_var": "exp_avg_sq_row",
    "col_var": "exp_avg_sq_col",
}


def read_slot(optimizer: Optimizer, path: str, slot: str, axes: Axes) -> Array:
    if slot == "step":
        return to_numpy(optimizer.step)
    return to_numpy(_held(optimizer, path, slot, axes)[_KEYS[slot]], axes)


def write_slot(optimizer: Optimizer, path: str, slot: str, axes: Axes, value: Array) -> None:
    if slot == "step":
        write_step(optimizer, int(value))
    else:
        held = _held(optimizer, path, slot, axes)
        held[_KEYS[slot]] = to_mlx(value, axes).reshape(held[_KEYS[slot]].shape)


def write_step(optimizer: Optimizer, done: int) -> None:
    """One count serves all of an optimizer's parameters, and its schedule."""
    optimizer.state["step"] = mx.array(done, optimizer.step.dtype)


def _held(optimizer: Optimizer, path: str, slot: str, axes: Axes) -> Any:
    if axes and slot in ("row_var", "col_var"):
        raise Unsupported("MLX's Adafactor factors a kernel's width and channels, so it has other slots")
    return reduce(getitem, path.split("."), optimizer.state)
