"""What the adapters share about optimizers."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec

from conformance.adapter import Unsupported
from conformance.spec import LBFGS, Case, Optimizer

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


def require_swappable(case: Case) -> None:
    """Of a case in which a user's optimizer stands in for the framework's."""
    if any(type(group.optimizer) is not type(case.optimizer) for group in case.groups):
        raise Unsupported("a swapped-in optimizer trains every parameter, and this case has several kinds")
    if isinstance(case.optimizer, LBFGS):
        raise Unsupported(
            "a swapped-in optimizer's slots go by parameter, and L-BFGS's history spans them all"
        )


def schedule_counter(counts: Iterable[float]) -> dict[str, float]:
    """Where each group counts the schedule's steps for itself. If they disagree, the count is no number."""
    distinct = set(map(float, counts))
    return {"schedule_step": min(distinct) if len(distinct) == 1 else math.nan} if distinct else {}
