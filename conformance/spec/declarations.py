"""Conventions and known bugs, as adapters and users declare them in TOML."""

import builtins
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from conformance.errors import unknown
from conformance.spec.base import features, possible_features
from conformance.spec.case import Case

FORMAT = 1
REMEDIED = "remedied"  # the mode in which an adapter applies every remedy that it states

# A pattern that finds something in one of these tells no error from another.
_ANY_ERROR = ("", 'SomeError: it went wrong\n  File "some.py", line 1, in <module>\n    it()')
_BARE_ERRORS = [f"{name}: " for name in dir(builtins) if name.endswith("Error")]


@dataclass(frozen=True)
class Setting:
    """Where and how a case is run."""

    backend: str
    device: str
    mode: str
    versions: Mapping[str, str]


class _Scoped(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    summary: str
    remedy: str = ""  # what a user passes to be rid of it
    versions: str = ""  # a requirement such as "torch>=2.13,<2.14"; empty for all versions
    seen: dict[str, tuple[str, ...]] = {}  # by package. A record, which limits nothing
    fixed: dict[str, str] = {}  # by package, the first version without it
    backend: str = "*"
    modes: tuple[str, ...] = ("*",)
    devices: tuple[str, ...] = ("*",)
    cases: tuple[str, ...] = ("*",)
    # Features that the case must all have; "a|b" is either, and "!a" is its absence
    when: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.versions and not _is_version_range(self.versions):
            raise ValueError(f'versions = "{self.versions}" should look like "torch>=2.13,<2.14"')
        for version in (*self.fixed.values(), *(each for seen in self.seen.values() for each in seen)):
            if not release(version):
                raise ValueError(f'"{version}" is no version; write one as "2.13.0"')
        for option in (option for condition in self.when for option in _options(condition)):
            if (feature := option.removeprefix("!").partition("=")[0]) not in possible_features():
                raise unknown("feature", feature, possible_features())

    @property
    def packages(self) -> list[str]:
        limited = [Requirement(self.versions).name] if self.versions else []
        return [name.lower() for name in (*limited, *self.seen, *self.fixed)]

    def applies(self, case: Case, setting: Setting) -> bool:
        return (
            matches(setting.mode, self.modes)
            and self.concerns(case)
            and not (self.remedy and setting.mode == REMEDIED)
            and self.is_of_backend(setting)
        )

    def is_of_backend(self, setting: Setting) -> bool:
        """In some case and mode."""
        return (
            matches(setting.backend, (self.backend,))
            and matches(setting.device.partition(":")[0], self.devices)
            and self._covers(setting.versions)
        )

    def concerns(self, case: Case) -> bool:
        if not matches(case.name, self.cases):
            return False
        present = features(case) if self.when else frozenset()
        return all(_holds(each, present) for each in self.when)

    def is_due(self, versions: Mapping[str, str]) -> bool:
        """Whether it should show on these versions, so that a run without it contradicts the entry."""
        return all(
            release(versions.get(package.lower(), "")) in map(release, seen)
            for package, seen in self.seen.items()
        )

    def _covers(self, versions: Mapping[str, str]) -> bool:
        for package, fixed in self.fixed.items():
            # A build on the way to a release may not have the fix yet, so here it does not count as that.
            installed = versions.get(package.lower(), "")
            if release(installed) and Version(installed) >= Version(fixed):
                return False
        if not self.versions:
            return True
        wanted = Requirement(self.versions)
        installed = versions.get(wanted.name.lower(), "")
        return bool(installed) and wanted.specifier.contains(installed, prereleases=True)


class Convention(_Scoped, frozen=True, kw_only=True):
    """By design, the framework has another formula: the one that this fault names."""

    fault: str


class KnownBug(_Scoped, frozen=True, kw_only=True):
    """An upstream bug. It excuses only the wrong result, or the error, that it describes."""

    name: str
    fault: str = ""  # that reproduces it
    tensors: tuple[str, ...] = ()  # globs, such as "grad/lstm.*". The next four say how these are wrong
    symptom: Literal["", "float32", "uncast", "unchanged", "infinite", "overflow", "garbage"] = ""
    within: float | None = None  # the largest error, over the largest right value or change
    elements: int | None = None  # the most that are wrong in one tensor
    rows: tuple[int, ...] = ()  # the only ones that are wrong, along the first axis
    error: str = ""  # a regular expression
    intermittent: bool = False
    spoils_later_steps: bool = False  # it leaves garbage behind, so only the steps up to it are judged
    report: str = ""  # where it is reported upstream
    confirmed: bool = False  # the framework's maintainers have called it a bug

    def __post_init__(self) -> None:
        super().__post_init__()
        for problem in self._problems():
            raise ValueError(f"bug {self.name!r}{problem}")

    @property
    def describes_tensors(self) -> bool:
        return bool(self.symptom) or self.within is not None

    @property
    def describes_error(self) -> bool:
        kinds = sum(bool(re.search(self.error, message)) for message in _BARE_ERRORS)
        return kinds < 2 and not any(re.search(self.error, message) for message in _ANY_ERROR)

    @property
    def is_sweeping(self) -> bool:
        """Whether it would excuse a tensor that is wrong throughout, such as weights that never train."""
        confined = self.symptom or self.rows or self.elements
        return self.symptom in ("garbage", "overflow") or (not confined and (self.within or 0) >= 1)

    def _problems(self) -> Iterator[str]:
        placed = bool(self.rows) or self.elements is not None
        if not (self.fault or self.tensors or self.error):
            yield " must name its `tensors` or its `error`, or the `fault` that reproduces it"
        if (self.describes_tensors or placed) and not self.tensors:
            yield " must name the `tensors` that show its symptom"
        if self.tensors and not self.describes_tensors and (self.fault or placed):
            yield " must say how its `tensors` are wrong, with `symptom` or `within`"
        if self.within is not None and not 0 < self.within < math.inf:
            yield ": `within` must be a finite number above 0"
        if self.elements is not None and self.elements < 1:
            yield ": `elements` must be 1 or more"
        if self.symptom == "uncast" and self.tensors != ("output",):
            yield ': `symptom = "uncast"` goes with `tensors = ["output"]`'
        if self.symptom == "garbage":
            if matches("loss", self.tensors) or matches("output", self.tensors):
                yield ": garbage in the loss or the output leaves nothing to judge; name other `tensors`"
        elif self.spoils_later_steps and (self.describes_tensors or self.fault):
            yield ': `spoils_later_steps` needs `symptom = "garbage"`; nothing else spoils a step'
        try:
            re.compile(self.error)
        except (re.error, OverflowError, RecursionError) as problem:
            yield f": `error` is no regular expression: {problem}"


class Translation(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The same step, which this framework spells in another way. It is for porters, and excuses nothing."""

    subject: str
    how: str
    standard: str = ""  # the spec's formula, and the framework's, where an argument means something else
    formula: str = ""
    case: str = ""  # a shared one that uses it, by which a report tells whether another backend has it

    def __post_init__(self) -> None:
        if bool(self.standard) != bool(self.formula):
            raise ValueError(f"translation {self.subject!r} must have both `standard` and `formula`, or none")


class Declarations(Struct, frozen=True, forbid_unknown_fields=True):
    convention: tuple[Convention, ...] = ()
    bug: tuple[KnownBug, ...] = ()
    translation: tuple[Translation, ...] = ()
    # A command, if pinning the adapter's packages is not enough. $packages is those pins, $torch one version
    install: str = ""
    format: int = FORMAT

    @property
    def faults(self) -> list[str]:
        return [each.fault for each in self.convention] + [bug.fault for bug in self.bug if bug.fault]

    def __add__(self, other: "Declarations") -> "Declarations":
        return Declarations(
            self.convention + other.convention,
            self.bug + other.bug,
            self.translation + other.translation,
            other.install or self.install,
        )

    def of_backend(self, setting: Setting) -> "Declarations":
        return replace(
            self,
            convention=tuple(each for each in self.convention if each.is_of_backend(setting)),
            bug=tuple(each for each in self.bug if each.is_of_backend(setting)),
        )

    def scoped(self, case: Case, setting: Setting) -> "Declarations":
        return Declarations(
            tuple(convention for convention in self.convention if convention.applies(case, setting)),
            tuple(bug for bug in self.bug if bug.applies(case, setting)),
        )


def matches(name: str, globs: tuple[str, ...]) -> bool:
    """Any of the globs, and none of those with "!" ahead. These alone take from all names."""
    if globs == ("*",):  # as most scopes are
        return True
    banned = [glob[1:] for glob in globs if glob.startswith("!")]
    wanted = [glob for glob in globs if not glob.startswith("!")] or (["*"] if banned else [])
    return any(fnmatchcase(name, x) for x in wanted) and not any(fnmatchcase(name, x) for x in banned)


def release(version: str) -> Version | None:
    """The release that a build belongs to: 2.13.0 for 2.13.0+cpu and 2.13.0a0. None if it is no version."""
    try:
        return Version(Version(version).base_version)
    except InvalidVersion:
        return None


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
