"""Finds adapters, and what is installed beneath them."""

import fnmatch
import hashlib
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import msgspec
from packaging.requirements import InvalidRequirement, Requirement

from conformance.adapter import CHAINS, Adapter, Mode
from conformance.errors import InputError, unknown
from conformance.files import digest_of, source_digest
from conformance.runner.python_file import defined_in
from conformance.spec.base import possible_features
from conformance.spec.declarations import Declarations, release


def backend_names() -> list[str]:
    return sorted(metadata.entry_points(group="conformance.adapters").names)


def is_file(backend: str) -> bool:
    return backend.lower().endswith(".py")


@cache
def load_adapter(backend: str) -> Adapter:
    """`backend` names an entry point, or a Python file that defines ADAPTER."""
    adapter = defined_in(Path(backend).expanduser(), "ADAPTER") if is_file(backend) else _installed(backend)
    if not isinstance(adapter, Adapter):
        raise InputError(f"{backend} must define ADAPTER = conformance.adapter.Adapter(...), or = swap(...)")
    for label in (glob.partition("=")[0] for glob in adapter.supports if glob not in CHAINS):
        if not fnmatch.filter(possible_features(), label):
            raise InputError(f"{backend}: supports names an {unknown('feature', label, possible_features())}")
    return adapter


def _installed(backend: str) -> object:
    """An entry point that is a function is called with what follows a colon: `array_api:jax.numpy`."""
    name, colon, argument = backend.partition(":")
    if name not in backend_names():
        raise unknown("backend", name, backend_names())
    try:
        found = metadata.entry_points(group="conformance.adapters")[name].load()
    except Exception as error:
        raise InputError(f"the adapter {name} does not load: {type(error).__name__}: {error}") from error
    if colon and not callable(found):
        raise InputError(f"the {name} backend takes nothing after a colon")
    return found(argument) if callable(found) else found


def requirements(adapter: Adapter) -> list[Requirement]:
    try:
        return list(map(Requirement, adapter.packages))
    except InvalidRequirement:
        raise InputError(
            f'{adapter.name}: packages={adapter.packages!r} should look like ("torch>=2.10", "numpy")'
        ) from None


def installed_versions(adapter: Adapter) -> dict[str, str]:
    versions = {}
    for wanted in requirements(adapter):
        needs = f"the {adapter.name} backend needs"
        try:
            found = versions[wanted.name.lower()] = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            raise InputError(f"{needs} {wanted.name}, which is not installed") from None
        if (number := release(found)) and number not in wanted.specifier:
            raise InputError(f"{needs} {wanted}, and {found} is installed")
    return versions


def code_digest(backend: str, declarations: Declarations) -> str:
    """Of this package, the adapter and what is declared: all that decides a result, beside the framework."""
    if is_file(backend):
        own = [Path(backend).expanduser()]
    else:
        entry = metadata.entry_points(group="conformance.adapters")[backend.partition(":")[0]]
        module = Path(sys.modules[entry.module].__file__ or "")
        own = list(module.parent.rglob("*.py")) if module.stem == "__init__" else [module]
    sources = source_digest(), digest_of(own), declarations
    return hashlib.sha256(msgspec.json.encode(sources)).hexdigest()[:16]


def mode_named(adapter: Adapter, name: str) -> Mode:
    modes = {mode.name: mode for mode in adapter.modes}
    if name not in modes:
        raise unknown(f"{adapter.name} mode", name, modes)
    return modes[name]
