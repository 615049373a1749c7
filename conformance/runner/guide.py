"""Declarations in a reader's words, for a run's report and for the manual's porting page."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template

from conformance.faults import fault_named
from conformance.faults.written import SUBJECT_OF
from conformance.report.paths import without_paths
from conformance.results.guide import Bug, Difference, Guide, Standing
from conformance.spec.declarations import Convention, Declarations, KnownBug, Setting, Translation


def guide(declared: Declarations, files: Sequence[Path], setting: Setting) -> Guide:
    """`files` are those that `declared` was read from."""
    own = declared.of_backend(setting)
    scripts = {name: path for file in files for name, path in scripts_beside(file).items()}
    return Guide(
        install=without_paths(_install(declared.install, setting.versions)),
        differences=tuple(differences(own)),
        bugs=tuple(bug(each, scripts.get(each.name)) for each in own.bug),
    )


def scripts_beside(file: Path) -> dict[str, Path]:
    """By the name of the bug that each shows."""
    return {path.stem: path for path in (file.parent / "bugs").glob("*.py") if path.is_file()}


def differences(declared: Declarations) -> Iterator[Difference]:
    yield from map(translation, declared.translation)
    yield from map(convention, declared.convention)


def translation(entry: Translation) -> Difference:
    return Difference(
        subject=without_paths(entry.subject),
        standard=without_paths(entry.standard),
        formula=without_paths(entry.formula),
        remedy=without_paths(entry.how),
        case=without_paths(entry.case),
    )


def convention(entry: Convention) -> Difference:
    subject = SUBJECT_OF.get(entry.fault)
    return Difference(
        subject=subject.title if subject else entry.fault,
        fault=entry.fault,
        summary=without_paths(entry.summary),
        standard=subject.standard if subject else "",
        formula=subject.instead[entry.fault] if subject else fault_named(entry.fault).summary,
        remedy=without_paths(entry.remedy),
        modes=_modes(entry),
        versions=_versions(entry),
    )


def bug(entry: KnownBug, script: Path | None) -> Bug:
    return Bug(
        name=entry.name,
        summary=without_paths(entry.summary),
        remedy=without_paths(entry.remedy),
        modes=_modes(entry),
        versions=_versions(entry),
        report=without_paths(entry.report),
        standing=_standing(entry),
        script=without_paths(script.read_text("utf-8-sig", "replace")) if script else "",
    )


def _standing(entry: KnownBug) -> Standing:
    if entry.confirmed or entry.fixed:
        return "confirmed"
    return "reported" if entry.report else "our reading"


def _modes(entry: Convention | KnownBug) -> str:
    named = (f"not `{mode[1:]}`" if mode.startswith("!") else f"`{mode}`" for mode in entry.modes)
    return "" if entry.modes == ("*",) else ", ".join(named)


def _versions(entry: Convention | KnownBug) -> str:
    seen = (f"{package} {', '.join(versions)}" for package, versions in entry.seen.items())
    fixed = (f"fixed in {package} {version}" for package, version in entry.fixed.items())
    return "; ".join(filter(None, [entry.versions, *seen, *fixed]))


def _install(template: str, versions: Mapping[str, str]) -> str:
    public = {name: version.partition("+")[0] for name, version in versions.items()}  # PyPI has no +cpu
    pins = shlex.join(map("==".join, public.items()))
    names = {name.replace("-", "_"): version for name, version in public.items()} | {"packages": pins}
    return Template(template or ("pip install $packages" if pins else "")).safe_substitute(names)
