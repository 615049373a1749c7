"""What the adapters share about optimizers."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec

from conformance.spec import Optimizer

# PyTorch's arguments that gather several of the spec's. MLX and MegEngine have them too.
TUPLES = {
    "betas": ("beta1", "beta2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("min_step", "max_step"),
    "eps": ("eps1", "eps2"),
}


def torch_style_arguments(optimizer: Optimizer) -> dict[str, Any]:
    arguments = msgspec.structs.asdict(optimizer)
    for name, fields in TUPLES.items():
        if fields[0] in arguments:
            arguments[name] = tuple(map(arguments.pop, fields))
    return arguments


def schedule_counter(counts: Iterable[float]) -> dict[str, float]:
    """Where each group counts the schedule's steps for itself. If they disagree, the count is no number."""
    distinct = set(map(float, counts))
    return {"schedule_step": min(distinct) if len(distinct) == 1 else math.nan} if distinct else {}
