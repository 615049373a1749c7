"""The makers' libraries, which read the formats that we have no parser for."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from conformance.errors import InputError


def library(name: str, path: Path, kind: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"{path}: reading {kind} needs a package; run `pip install {name}`") from None


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """No library documents all that a damaged file makes it raise."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{path}: truncated or damaged {kind}: {cause}") from None


def is_inside(name: str) -> bool:
    """Whether a path in a file stays in its folder: by name only, and by the stricter rules of Windows.

    Links are followed, as a model hub's cache is a folder of links.
    """
    spelling = PureWindowsPath(name)
    return not spelling.anchor and ".." not in spelling.parts and name.isprintable()


def nested(leaves: dict[tuple[Any, ...], object]) -> dict[Any, Any]:
    """The tree that a format stores as a list of paths."""
    tree: dict[Any, Any] = {}
    for (*above, last), leaf in leaves.items():
        node = tree
        for key in above:
            node = node.setdefault(key, {})
        node[last] = leaf
    return tree
