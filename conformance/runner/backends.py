"""Finds adapters, and what is installed beneath them."""

import fnmatch
import runpy
from functools import cache
from importlib import metadata
from pathlib import Path

from conformance.adapter import Adapter, Mode
from conformance.errors import InputError, unknown
from conformance.spec.base import possible_features


def backend_names() -> list[str]:
    return sorted(metadata.entry_points(group="conformance.adapters").names)


@cache
def load_adapter(backend: str) -> Adapter:
    """`backend` is an entry point's name, or the path of a Python file that defines ADAPTER."""
    is_file = backend.lower().endswith(".py")
    if is_file and not Path(backend).is_file():
        raise InputError(f"{backend}: no such file")
    if not is_file and backend not in backend_names():
        raise unknown("backend", backend, backend_names())
    try:
        if is_file:
            adapter = runpy.run_path(backend).get("ADAPTER")
        else:
            adapter = metadata.entry_points(group="conformance.adapters")[backend].load()
    except Exception as error:
        raise InputError(f"the adapter {backend} does not load: {type(error).__name__}: {error}") from error
    if not isinstance(adapter, Adapter):
        raise InputError(f"{backend} must define ADAPTER = conformance.adapter.Adapter(...)")
    for label in (glob.partition("=")[0] for glob in adapter.supports):
        if not fnmatch.filter(possible_features(), label):
            raise InputError(f"{backend}: supports names an {unknown('feature', label, possible_features())}")
    return adapter


def installed_versions(adapter: Adapter) -> dict[str, str]:
    versions = {}
    for package in adapter.packages:
        try:
            versions[package.lower()] = metadata.version(package)
        except metadata.PackageNotFoundError:
            raise InputError(f"the {adapter.name} backend needs {package}, which is not installed") from None
    return versions


def mode_named(adapter: Adapter, name: str) -> Mode:
    modes = {mode.name: mode for mode in adapter.modes}
    if name not in modes:
        raise unknown(f"{adapter.name} mode", name, modes)
    return modes[name]
