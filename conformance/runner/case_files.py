"""The cases of a run with their references: the shared ones, or those of a user's Python file."""

import hashlib
import os
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from conformance.cases import catalogue
from conformance.cases.select import select_names
from conformance.errors import InputError
from conformance.report.paths import portable
from conformance.runner.python_file import defined_in
from conformance.runner.references import References
from conformance.spec import Case


@dataclass(frozen=True)
class CaseSet:
    cases: dict[str, Case]
    references: References
    options: tuple[str, ...] = ()  # that choose it on the command line
    file: Path | None = None
    derived: frozenset[str] = frozenset()  # made for this run from other cases, so they have no reference

    def place_from(self, out: Path) -> str:
        """Tells the file from others of its name, and stays the same when the project moves."""
        way = portable(self.file.resolve(), out.resolve()) if self.file else ""
        return way and hashlib.sha256(os.fsencode(way)).hexdigest()[:16]

    def select(self, expression: str | None) -> list[Case]:
        names = self.cases.keys() if expression is None else select_names(expression, self.cases)
        return [case for name, case in self.cases.items() if name in names]


def load_cases(file: Path | None = None) -> CaseSet:
    if file is None:
        return CaseSet(catalogue(), References())
    file = file.expanduser()
    cases = defined_in(file, "CASES")
    if not (isinstance(cases, list | tuple) and cases and all(isinstance(case, Case) for case in cases)):
        raise InputError(f"{file} must define CASES, a list of one conformance.spec.Case or more")
    for name, count in Counter(case.name for case in cases).items():
        if count > 1:
            raise InputError(f"{file}: {count} cases are named {name}")
        if name != name.lower() or not re.fullmatch(r"[\w./=+-]+", name):
            raise InputError(f"{file}: -k could not select {name!r}; use lower case, digits and _ . / = + -")
    if seeded := [case.name for case in cases if case.seed]:
        raise InputError(f"{file}: {seeded[0]} sets a seed, which is for --seeds; another name draws anew")
    options = ("--cases", portable(file))
    references = References(
        file.with_suffix(".references"), f"conformance references update {shlex.join(options)}"
    )
    return CaseSet({case.name: case for case in cases}, references, options, file)
