"""Watches, runs and writes into a user's PyTorch objects."""

from typing import TYPE_CHECKING

from conformance.frameworks import on_demand

if TYPE_CHECKING:
    from conformance.frameworks.torch import (
        float64,
        generators,
        kernels,
        memory,
        modules,
        reruns,
        runner,
        saving,
        training,
        watcher,
    )

__all__ = [
    "float64",
    "generators",
    "kernels",
    "memory",
    "modules",
    "reruns",
    "runner",
    "saving",
    "training",
    "watcher",
]

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = on_demand(__name__, __all__)
