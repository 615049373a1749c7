"""All code that watches, runs or writes into a user's live objects.

A module that is named after a framework imports it. Other code reaches such a module as an attribute,
as in `frameworks.torch.memory.address(tensor)`, which imports it then, and only after `is_instance` or
`loaded` has shown that the user has loaded that framework.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conformance.frameworks import (
        hf_resume,
        hf_trainer,
        jax,
        keras,
        lightning,
        lightning_resume,
        megengine,
        nnx,
        peft,
        torch,
        transformers,
    )

__all__ = [
    "hf_resume",
    "hf_trainer",
    "jax",
    "keras",
    "lightning",
    "lightning_resume",
    "megengine",
    "nnx",
    "on_demand",
    "peft",
    "torch",
    "transformers",
]


def on_demand(package: str, modules: list[str]) -> Callable[[str], ModuleType]:
    """A package's `__getattr__`, which imports each of these modules at its first use."""

    def import_module(name: str) -> ModuleType:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return import_module


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = on_demand(__name__, __all__)
