"""`conformance list`."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from conformance.cli.output import cases_option, json_option, print_json, say
from conformance.errors import InputError
from conformance.faults import FAULTS
from conformance.runner.backends import backend_names, installed_versions, load_adapter
from conformance.runner.case_files import load_cases
from conformance.spec import features
from conformance.spec.needs import needs

_Rows = Iterator[tuple[str, str, dict[str, Any]]]  # a name, a line about it, and its JSON fields


def _cases(file: Path | None = None) -> _Rows:
    for name, case in load_cases(file).cases.items():
        needed = sorted(needs(case))
        yield name, " ".join(needed), {"needs": needed, "features": sorted(features(case)), "spec": case}


def _backends() -> _Rows:
    for name in backend_names():
        modes, versions, problem = [], {}, ""
        try:
            modes = [mode.name for mode in load_adapter(name).modes]
            versions = installed_versions(load_adapter(name))
        except InputError as error:
            problem = str(error)
        state = problem or ", ".join(map(" ".join, versions.items()))
        line = f"{state}; modes: {', '.join(modes)}" if modes else state
        yield name, line, {"modes": modes, "versions": versions, "problem": problem}


def _faults() -> _Rows:
    for name, fault in FAULTS.items():
        yield name, fault.summary, {"summary": fault.summary}


_LISTS: dict[str, Callable[[], _Rows]] = {"cases": _cases, "backends": _backends, "faults": _faults}


@click.command("list")
@click.argument("what", type=click.Choice(list(_LISTS)))
@cases_option
@json_option
def listing(what: str, file: Path | None, as_json: bool) -> None:
    """List the cases, the backends or the faults."""
    if file and what != "cases":
        raise InputError(f"--cases changes no list of {what}; it goes with `list cases`, and with `audit`")
    rows = list(_cases(file) if file else _LISTS[what]())
    if as_json:
        print_json([{"name": name, **fields} for name, _, fields in rows])
    else:
        width = max(len(name) for name, _, _ in rows)
        say("\n".join(f"{name:{width}}  {line}" for name, line, _ in rows))
