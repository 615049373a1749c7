"""Failures that share a cause, and the files that show it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from conformance.curation.fuzz.shrinking import Draw
from conformance.errors import printable
from conformance.files import write_atomically
from conformance.oracle.expect.step import first_step
from conformance.results.case import CaseResult
from conformance.results.text import counted
from conformance.runner.references import Entry, References
from conformance.spec import Case
from conformance.spec.base import Spec, kind
from conformance.spec.inputs import digest, generate
from conformance.spec.needs import needs

WORTH_A_LOOK = ("fail", "error", "inconclusive")
SMALLEST, DRAWN = "case.py", "drawn.py"
# Shrinking ends at these whatever the cause is, so they say nothing about it.
_LEAST = frozenset({"linear", "mse", "sgd"})
_WIDTH = 110


def symptom(result: CaseResult) -> str:
    """What has to stay the same while a case shrinks. Empty if nothing is wrong."""
    if result.status not in WORTH_A_LOOK:
        return ""
    if result.status == "fail":
        return f"wrong at stage {result.stage}"
    first_line = next(iter(result.contract or result.message.strip().splitlines()), result.status)
    return re.sub(r"\b(0x[\da-f]+|\d[\d., ]*)\b", "N", first_line)[:100]


@dataclass
class Finding:
    folder: Path
    smallest: Draw
    result: CaseResult  # of the smallest case
    drawn: list[Case] = field(default_factory=list)  # the first few that have this cause, as they were drawn
    draws: int = 0
    remarks: list[str] = field(default_factory=list)
    in_any_mode: bool = False  # it shows in the default mode

    @property
    def takes(self) -> frozenset[str]:
        """What the smallest case uses, and so what the failure needs."""
        case = self.smallest.case
        beyond = needs(case) - _LEAST
        in_update = self.result.stage == "update" and kind(case.optimizer) == "sgd"
        return beyond | {"sgd"} if in_update else beyond

    @property
    def cause(self) -> str:
        uses = ", ".join(sorted(self.takes)) or f"an input of shape {self.smallest.case.data.shape}"
        return f"{symptom(self.result)}, with {uses}"

    def text(self) -> str:
        heading = f"{self.cause} ({counted(max(self.draws, 1), 'draw')})"
        lines = [self.result.summary(), *(f"  {line}" for line in (*self.remarks, f"files: {self.folder}"))]
        return "\n".join([printable(heading), *lines, ""])

    def accounts_for(self, case: Case, result: CaseResult) -> bool:
        same_mode = self.in_any_mode or result.mode == self.result.mode
        return same_mode and symptom(result) == symptom(self.result) and self.takes <= needs(case)


def write_cases(file: Path, cases: list[Case], about: str) -> None:
    """A file for `--cases`. Its references are the oracle's own, with no witness."""
    references, entries = References(file.with_suffix(".references")), {}
    file.parent.mkdir(parents=True, exist_ok=True)
    for case in cases:
        inputs = generate(case)
        entries[case.name] = Entry(
            digest(case, inputs), references.add_file(case.name, first_step(case, inputs))
        )
    references.entries_to_update(whole=True)
    listed = "".join(f"    {_source(case, 1)},\n" for case in cases)
    write_atomically(
        file, [f'"""{about}"""\n\nfrom conformance import spec\n\nCASES = [\n{listed}]\n'.encode()]
    )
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
