"""A user's own declarations. One with a mistyped scope would never apply, and never say why."""

import difflib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from conformance.adapter import Adapter
from conformance.cases import catalogue
from conformance.errors import InputError, unknown
from conformance.faults import FAULTS
from conformance.files import read_toml
from conformance.runner.backends import backend_names, load_adapter, requirements
from conformance.spec.declarations import FORMAT, Declarations, matches

_TENSOR_KINDS = (
    "loss", "output", "grad", "input_grad", "buffer", "param", "slot", "counter", "handed_grad", "left_grad",
    "average",
)  # fmt: skip
# Only to catch a slip of the pen: the device of the run counts too, whatever its name.
_USUAL_DEVICES = ("cpu", "cuda", "hpu", "mlu", "mps", "mtia", "npu", "rocm", "tpu", "xla", "xpu")


def read_declarations(path: Path | None) -> Declarations:
    return read_toml(path, Declarations, "a known-bug file", FORMAT) if path else Declarations()


def refuse_unsound(declared: Declarations, path: Path | None) -> None:
    """Before a run starts: a mistyped fault, and a bug under which a backend that does nothing would do."""
    for fault in declared.faults:
        if fault not in FAULTS:
            raise InputError(f"{path}: {unknown('fault', fault, FAULTS)}")
    sweeping = [bug for bug in declared.bug if bug.is_sweeping]
    # Case by case, since finding a case's features is what takes time.
    concerned = [[bug.concerns(case) for bug in sweeping] for case in catalogue().values()]
    for bug, cases in zip(sweeping, zip(*concerned, strict=True), strict=True):
        if 2 * sum(cases) > len(cases):
            what = f"errors of {bug.within:.0%}" if bug.within else "garbage"
            raise InputError(
                f"{path}: bug {bug.name!r} would excuse {what} in most cases; "
                "say with `when` or `cases` what causes it"
            )


def read_known_bugs(
    path: Path, adapter: Adapter, cases: Collection[str], device: str
) -> tuple[Declarations, list[str]]:
    """With warnings: the file may serve other machines too, so a name that is unknown here can be right."""
    declared, adapters, warnings = read_declarations(path.expanduser()), [adapter], []
    for name in backend_names():
        with suppress(InputError):
            adapters.append(load_adapter(name))
    refuse_unsound(declared, path)
    backends = {each.name for each in adapters}
    modes = {mode.name for each in adapters for mode in each.modes}
    packages = {wanted.name.lower() for each in adapters for wanted in requirements(each)}
    for entry in (*declared.convention, *declared.bug):
        scopes = (
            ("backend", (entry.backend,), backends),
            ("mode", entry.modes, modes),
            ("device", entry.devices, {*_USUAL_DEVICES, device.partition(":")[0]}),
            ("case", entry.cases, cases),
            ("package", entry.packages, packages),
        )
        for kind, globs, known in scopes:
            if not globs and kind != "package":
                warnings.append(f"{path}: `{kind}s = []` matches nothing; leave it out to mean all")
            bare = (glob.removeprefix("!") for glob in globs)
            for glob in (glob for glob in bare if not any(matches(name, (glob,)) for name in known)):
                problem = f"{path}: {unknown(kind, glob, known)}"
                if (
                    kind != "package"
                    and "*" not in glob
                    and difflib.get_close_matches(glob, known, cutoff=0.75)
                ):
                    raise InputError(f"{problem} If it is right, write '{glob}*'")
                warnings.append(problem)
    for glob in (glob.removeprefix("!") for bug in declared.bug for glob in bug.tensors):
        if not any(matches(kind, (glob.partition("/")[0],)) for kind in _TENSOR_KINDS):
            warnings.append(f"{path}: {glob!r} matches no tensor; one is named as in 'param/{glob}'")
    return declared, list(dict.fromkeys(warnings))
