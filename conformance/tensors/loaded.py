"""Asks what the user has loaded, which imports nothing."""

import sys
from typing import Any


def loaded(name: str) -> Any:
    """The module of that name; None unless it has been imported."""
    return sys.modules.get(name)


def is_instance(node: object, package: str, *classes: str) -> bool:
    """A framework that was never imported has no instances."""
    module = sys.modules.get(package)
    return module is not None and isinstance(node, tuple(getattr(module, name) for name in classes))
