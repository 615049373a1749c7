"""Unpacks the wheels that this host lacks into a folder of ours. It needs no pip, and installs nothing."""

import json
import platform
import shutil
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

PROJECT = "train-conformance"


class Refusal(Exception):
    """Bad input, found before the project and its InputError can be imported."""


def unpack(pack: Path, folder: Path) -> Path:
    """A folder to import from. Python also runs it as the `conformance` command, whatever the current one."""
    wheels, site = folder / "wheels", folder / "conformance"
    for old in (wheels, site):  # the host may have changed, or the last call have been killed
        shutil.rmtree(old, ignore_errors=True)
    with ZipFile(pack) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        archive.extractall(folder, (name for name in archive.namelist() if name.startswith("wheels/")))
    packed_for = f"Python {manifest['python']} on Linux {manifest['machine']}"
    here = f"Python {sys.version_info[0]}.{sys.version_info[1]} on {platform.system()} {platform.machine()}"
    if here != packed_for:
        raise Refusal(f"this is {here}, and the pack is for {packed_for}; see `nox -s pack -- --help`")
    if not installed("numpy"):
        raise Refusal(f"{sys.executable} has no NumPy; use the Python that has PyTorch and JAX")

    sys.path.append(str(next(wheels.glob("packaging-*.whl"))))  # last, so the host's own comes first
    try:
        chosen = lacking(wheels, [PROJECT, *(manifest["for_jax"] if installed("jax") else ())])
    finally:
        sys.path.pop()
        for name in [name for name in sys.modules if name.partition(".")[0] == "packaging"]:
            del sys.modules[name]  # it may be too old for the project
    for wheel in chosen:
        shutil.unpack_archive(wheel, site, "zip")
    shutil.copy(site / "conformance/__main__.py", site)
    return site


def lacking(wheels: Path, wanted: Iterable[str]) -> set[Path]:
    """The project's wheel, and that of each requirement which the host has no fitting release of."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    packed = {canonicalize_name(wheel.name.partition("-")[0]): wheel for wheel in wheels.glob("*.whl")}
    chosen: set[Path] = set()
    pending = list(map(Requirement, wanted))
    while pending:
        need = pending.pop()
        wheel = packed.get(canonicalize_name(need.name))
        own = need.name != PROJECT and installed(need.name)
        if wheel is None or wheel in chosen or (own and need.specifier.contains(own, prereleases=True)):
            continue
        chosen.add(wheel)
        for each in map(Requirement, next(iter(metadata.distributions(path=[str(wheel)]))).requires or ()):
            if not each.marker or any(each.marker.evaluate({"extra": x}) for x in ("", *need.extras)):
                pending.append(each)
    return chosen


def installed(name: str) -> str:
    """The host's version, if it has one."""
    path = [place for place in sys.path if not place.endswith(".whl")]
    return next((found.version for found in metadata.distributions(name=name, path=path)), "")
