"""Asks whether a framework is loaded, which imports nothing."""

import sys


def is_instance(node: object, package: str, *classes: str) -> bool:
    """A framework that was never imported has no instances."""
    module = sys.modules.get(package)
    return module is not None and isinstance(node, tuple(getattr(module, name) for name in classes))
