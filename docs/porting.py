"""Writes porting.md from the adapters' declarations: `python docs/porting.py`."""

from collections.abc import Iterator
from pathlib import Path

from conformance.spec.declarations import Convention, KnownBug, read_declarations

PAGE = Path(__file__).resolve().with_suffix(".md")

_INTRODUCTION = """\
# Where the frameworks differ

Generated from the adapters' `declarations.toml` by `python docs/porting.py`.

The spec follows PyTorch. A difference that has a switch, such as a default or the meaning of BatchNorm's
`momentum`, is not listed here: the adapter sets the switch, and `conformance list faults` names what
a port that forgets it does.
"""


_BUGS = """## Known bugs

Each of these {} bugs has a reproduction that does not use this package. `pytest tests/upstream` runs those of
the frameworks that are installed, as expected failures.
"""


def _table(*rows: tuple[str, ...]) -> str:
    header, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body]) + "\n"


def _who(name: str, entry: Convention | KnownBug) -> str:
    return name if entry.backend == "*" else entry.backend


def _sections() -> Iterator[str]:
    files = sorted(PAGE.parents[1].glob("adapters/*/declarations.toml"))
    declared = {path.parent.name: read_declarations(path) for path in files}
    yield _INTRODUCTION
    yield "## Conventions\n\nAnother formula, with no switch. Runs are judged in full against it.\n"
    yield _table(
        ("backend", "difference", "fault", "versions"),
        *(
            (_who(name, convention), convention.summary, f"`{convention.fault}`", f"`{convention.versions}`")
            for name, declarations in declared.items()
            for convention in declarations.convention
        ),
    )
    yield _BUGS.format(len({bug.name for declarations in declared.values() for bug in declarations.bug}))
    yield _table(
        ("backend", "bug", "what happens", "modes", "versions"),
        *(
            (
                _who(name, bug),
                f"[{bug.name}]({bug.report})" if bug.report else bug.name,
                bug.summary,
                ", ".join(f"`{mode}`" for mode in bug.modes).replace("`*`", "all"),
                f"`{bug.versions}`",
            )
            for name, declarations in declared.items()
            for bug in declarations.bug
        ),
    )


def page() -> str:
    return "\n".join(_sections())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
