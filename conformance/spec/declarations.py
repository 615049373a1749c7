"""Conventions and known bugs, as adapters and users declare them in TOML."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement

from conformance.errors import unknown
from conformance.spec.base import features, possible_features
from conformance.spec.case import Case
from conformance.spec.toml_file import read_toml

FORMAT = 1


@dataclass(frozen=True)
class Setting:
    """Where and how a case is run."""

    backend: str
    device: str
    mode: str
    versions: Mapping[str, str]


class _Scoped(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    summary: str
    versions: str = ""  # a requirement such as "torch>=2.13,<2.14"; empty for all versions
    backend: str = "*"
    modes: tuple[str, ...] = ("*",)
    devices: tuple[str, ...] = ("*",)
    cases: tuple[str, ...] = ("*",)
    # Features that the case must all have; "a|b" is either, and "!a" is its absence
    when: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.versions and not _is_version_range(self.versions):
            raise ValueError(f'versions = "{self.versions}" should look like "torch>=2.13,<2.14"')
        for option in (option for condition in self.when for option in _options(condition)):
            if (feature := option.removeprefix("!").partition("=")[0]) not in possible_features():
                raise unknown("feature", feature, possible_features())

    def applies(self, case: Case, setting: Setting) -> bool:
        scopes = (
            (setting.backend, (self.backend,)),
            (setting.mode, self.modes),
            (setting.device.partition(":")[0], self.devices),
            (case.name, self.cases),
        )
        return (
            all(matches(name, globs) for name, globs in scopes)
            and self._covers(setting.versions)
            and all(_holds(condition, features(case)) for condition in self.when)
        )

    def _covers(self, versions: Mapping[str, str]) -> bool:
        if not self.versions:
            return True
        wanted = Requirement(self.versions)
        installed = versions.get(wanted.name.lower())
        return installed is not None and wanted.specifier.contains(installed, prereleases=True)


class Convention(_Scoped, frozen=True, kw_only=True):
    """The framework has another formula and no switch: the one that this fault names."""

    fault: str


class KnownBug(_Scoped, frozen=True, kw_only=True):
    """An upstream bug. It excuses only the tensors, or the error, that it names."""

    name: str
    tensors: tuple[str, ...] = ()  # globs, such as "grad/lstm.*"
    error: str = ""  # a regular expression
    intermittent: bool = False
    spoils_later_steps: bool = False  # it leaves garbage behind, so only the steps up to it are judged
    report: str = ""  # where it is reported upstream

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.tensors or self.error):
            raise ValueError(f"bug {self.name!r} must name its `tensors` or its `error`")
        try:
            re.compile(self.error)
        except (re.error, OverflowError, RecursionError) as problem:
            raise ValueError(f"bug {self.name!r}: `error` is no regular expression: {problem}") from None


class Declarations(Struct, frozen=True, forbid_unknown_fields=True):
    convention: tuple[Convention, ...] = ()
    bug: tuple[KnownBug, ...] = ()
    format: int = FORMAT

    def __add__(self, other: "Declarations") -> "Declarations":
        return Declarations(self.convention + other.convention, self.bug + other.bug)

    def scoped(self, case: Case, setting: Setting) -> "Declarations":
        return Declarations(
            tuple(convention for convention in self.convention if convention.applies(case, setting)),
            tuple(bug for bug in self.bug if bug.applies(case, setting)),
        )


def read_declarations(path: Path | None) -> Declarations:
    return read_toml(path, Declarations, "a known-bug file", FORMAT) if path else Declarations()


def matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _is_version_range(text: str) -> bool:
    try:
        return bool(Requirement(text).specifier)
    except InvalidRequirement:
        return False


def _options(condition: str) -> list[str]:
    return [option.strip() for option in condition.split("|")]


def _holds(condition: str, present: frozenset[str]) -> bool:
    return any(
        (option.removeprefix("!") in present) != option.startswith("!") for option in _options(condition)
    )
