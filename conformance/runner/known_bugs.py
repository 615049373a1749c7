"""A user's own declarations. One with a mistyped scope would never apply, and never say why."""

import difflib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from conformance.adapter import Adapter
from conformance.errors import InputError, unknown
from conformance.runner.backends import backend_names, load_adapter
from conformance.spec.declarations import Declarations, matches, read_declarations


def read_known_bugs(path: Path, adapter: Adapter, cases: Collection[str]) -> Declarations:
    declared, adapters = read_declarations(path), [adapter]
    for name in backend_names():
        with suppress(InputError):
            adapters.append(load_adapter(name))
    backends = {each.name for each in adapters}
    modes = {mode.name for each in adapters for mode in each.modes}
    for entry in (*declared.convention, *declared.bug):
        scopes = (
            ("backend", (entry.backend,), backends),
            ("mode", entry.modes, modes),
            ("device", entry.devices, ("cpu", "cuda")),
            ("case", entry.cases, cases),
        )
        for kind, globs, known in scopes:
            for glob in (glob for glob in globs if _is_near_miss(glob, known)):
                raise InputError(f"{path}: {unknown(kind, glob, known)} If it is right, write '{glob}*'")
    return declared


def _is_near_miss(glob: str, known: Collection[str]) -> bool:
    """The file may serve other machines too, so a name that is merely unknown here is no mistake."""
    if "*" in glob or any(matches(name, (glob,)) for name in known):
        return False
    return bool(difflib.get_close_matches(glob, known, cutoff=0.75))
