"""A user's own declarations. One with a mistyped scope would never apply, and never say why."""

import difflib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from conformance.adapter import Adapter
from conformance.errors import InputError, unknown
from conformance.runner.backends import backend_names, load_adapter, requirements
from conformance.spec.declarations import Declarations, matches, read_declarations


def read_known_bugs(path: Path, adapter: Adapter, cases: Collection[str]) -> tuple[Declarations, list[str]]:
    """With warnings: the file may serve other machines too, so a name that is unknown here can be right."""
    declared, adapters, warnings = read_declarations(path.expanduser()), [adapter], []
    for name in backend_names():
        with suppress(InputError):
            adapters.append(load_adapter(name))
    backends = {each.name for each in adapters}
    modes = {mode.name for each in adapters for mode in each.modes}
    packages = {wanted.name.lower() for each in adapters for wanted in requirements(each)}
    for entry in (*declared.convention, *declared.bug):
        scopes = (
            ("backend", (entry.backend,), backends),
            ("mode", entry.modes, modes),
            ("device", entry.devices, ("cpu", "cuda")),
            ("case", entry.cases, cases),
            ("package", entry.packages, packages),
        )
        for kind, globs, known in scopes:
            for glob in (glob for glob in globs if not any(matches(name, (glob,)) for name in known)):
                problem = f"{path}: {unknown(kind, glob, known)}"
                if (
                    kind != "package"
                    and "*" not in glob
                    and difflib.get_close_matches(glob, known, cutoff=0.75)
                ):
                    raise InputError(f"{problem} If it is right, write '{glob}*'")
                warnings.append(problem)
    return declared, list(dict.fromkeys(warnings))
