"""Writes porting.md from the adapters' declarations: `python docs/porting.py`."""

from collections.abc import Iterator
from pathlib import Path

from conformance.runner.known_bugs import read_declarations
from conformance.spec.declarations import Convention, Declarations, KnownBug

PAGE = Path(__file__).resolve().with_suffix(".md")

_INTRODUCTION = """\
# Where the frameworks differ

Generated from the adapters' `declarations.toml` by `python docs/porting.py`.

The spec follows PyTorch. Each adapter calls the framework's own layer or optimizer with the case's
hyperparameters, and leaves every other argument at its default. What then differs is listed here. An
argument that only has another name or unit, such as BatchNorm's `momentum`, is translated; each backend's
page lists those.

An entry is recognised by what it does, on any version. "Seen on" lists the versions that were run. Every
remedy is run too, in the backend's `remedied` mode or in a test.
"""


_BUGS = """## Known bugs

Each of these {total} bugs has a reproduction that does not use this package. `pytest tests/upstream` runs
those of the frameworks that are installed, as expected failures. Upstream has confirmed {confirmed}, by
saying so or by a fix. Another {reported} are reported there and not confirmed. That the other {ours} are bugs
is our reading.
"""
_STANDINGS = {"confirmed": "confirmed", "reported": "reported", "ours": "our reading"}


def _table(*rows: tuple[str, ...]) -> str:
    header, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body]) + "\n"


def _who(name: str, entry: Convention | KnownBug) -> str:
    return name if entry.backend == "*" else entry.backend


def _versions(entry: Convention | KnownBug) -> str:
    seen = (f"{package} {', '.join(versions)}" for package, versions in entry.seen.items())
    return "; ".join([*seen, *(f"fixed in {package} {version}" for package, version in entry.fixed.items())])


def _standing(bug: KnownBug) -> str:
    return "confirmed" if bug.confirmed or bug.fixed else "reported" if bug.report else "ours"


def _declared() -> dict[str, Declarations]:
    files = sorted(PAGE.parents[1].glob("adapters/*/declarations.toml"))
    return {path.parent.name: read_declarations(path) for path in files}


def bug_counts() -> dict[str, int]:
    """Entries with one report, or with one name in one file, are one bug."""
    standings = {
        bug.report or (name, bug.name): _standing(bug)
        for name, each in _declared().items()
        for bug in each.bug
    }
    return {"total": len(standings)} | {name: [*standings.values()].count(name) for name in _STANDINGS}


def _sections() -> Iterator[str]:
    declared = _declared()
    yield _INTRODUCTION
    yield "## Conventions\n\nAnother formula, by design. Runs are judged in full against it.\n"
    yield _table(
        ("backend", "difference", "remedy", "fault", "seen on"),
        *(
            (_who(name, each), each.summary, each.remedy, f"`{each.fault}`", _versions(each))
            for name, declarations in declared.items()
            for each in declarations.convention
        ),
    )
    yield _BUGS.format(**bug_counts())
    yield _table(
        ("backend", "bug", "what happens", "remedy", "modes", "seen on", "upstream"),
        *(
            (
                _who(name, bug),
                bug.name,
                bug.summary,
                bug.remedy,
                ", ".join(f"`{mode}`" for mode in bug.modes).replace("`*`", "all"),
                _versions(bug),
                f"[{_STANDINGS[_standing(bug)]}]({bug.report})" if bug.report else _STANDINGS[_standing(bug)],
            )
            for name, declarations in declared.items()
            for bug in declarations.bug
        ),
    )


def page() -> str:
    return "\n".join(_sections())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
