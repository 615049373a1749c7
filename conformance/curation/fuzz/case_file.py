"""Writes cases as a Python file for `--cases`."""

from pathlib import Path

import msgspec

from conformance.files import write_atomically
from conformance.oracle.expect.step import first_step
from conformance.runner.case_files import load_cases
from conformance.runner.references import Entry
from conformance.spec import Case
from conformance.spec.base import Spec
from conformance.spec.inputs import digest, generate

_WIDTH = 110


def write_cases(file: Path, cases: list[Case], about: str) -> None:
    """A file for `--cases`. Its references are the oracle's own, with no witness."""
    listed = "".join(f"    {_source(case, 1)},\n" for case in cases)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(
        file, [f'"""{about}"""\n\nfrom conformance import spec\n\nCASES = [\n{listed}]\n'.encode()]
    )
    # As they are read back, since a digest tells a default that was passed from one that was left out.
    written, entries = load_cases(file), {}
    references = written.references
    references.entries_to_update(whole=True)
    for name, case in written.cases.items():
        inputs = generate(case)
        try:
            due = first_step(case, inputs)
        except Exception:  # a fault in the oracle, which is then the finding
            continue
        entries[name] = Entry(digest(case, inputs), references.add_file(name, due))
    if entries:
        references.commit(entries)


def _source(value: object, depth: int) -> str:
    if isinstance(value, Spec):
        fields = (
            f for f in msgspec.structs.fields(value) if f.required or getattr(value, f.name) != f.default
        )
        opening = f"spec.{type(value).__name__}("
        inner = [f"{f.name}={_source(getattr(value, f.name), depth + 1)}" for f in fields]
    elif isinstance(value, tuple):
        opening, inner = "(", [_source(each, depth + 1) for each in value]
    else:
        return repr(value).replace("'", '"')
    line = f"{opening}{', '.join(inner)}{',' * (opening == '(' and len(inner) == 1)})"
    if "\n" not in line and len(line) + 4 * depth + len("optimizer=,") <= _WIDTH:
        return line
    return opening + "".join(f"\n{'    ' * (depth + 1)}{each}," for each in inner) + f"\n{'    ' * depth})"
