"""Writes porting.md from the adapters' declarations: `python docs/porting.py`."""

import ast
from collections.abc import Iterator
from pathlib import Path

from conformance.runner.known_bugs import read_declarations
from conformance.spec.declarations import Convention, Declarations, KnownBug

PAGE = Path(__file__).resolve().with_suffix(".md")

_INTRODUCTION = """\
# Where the frameworks differ

If you port a model and give the new framework the same hyperparameters, it may still take another step.
This page lists every such difference that the suite knows, with the remedy if there is one. Differences are
measured against the [spec](glossary.md#spec), which follows PyTorch, with all other arguments at their
defaults.

An argument that only has another name or unit, such as BatchNorm's `momentum`, is not listed here. Those
are under "Translations" for [JAX](jax.md#translations), [MegEngine](megengine.md#translations),
[MLX](mlx.md#translations) and [Keras](keras.md#translations).

The suite recognises a difference by its effect, on any version of the framework. "Seen on" lists the versions
on which it was observed. Every remedy is run too, in the backend's `remedied` mode or in a test.

This page is generated from the adapters' [declarations](declarations.md) by `python docs/porting.py`.
"""

_CONVENTIONS = """\
## Conventions

A convention is another formula that a framework has by design. The suite judges that framework in full
against its own formula, which is the [fault](faults.md) named in the table.
"""

_BUGS = """\
## Known bugs

Each of these {total} bugs has a reproduction that does not use this package. `pytest tests/upstream` runs
the reproductions for the frameworks that are installed, and expects each to fail. The last column says how
certain it is that each is a bug:

- **confirmed** ({confirmed}): the framework's maintainers have said so, or have fixed it.
- **reported** ({reported}): it is reported in the framework's issue tracker, but not confirmed there.
- **our reading** ({ours}): it is this project's own judgement.
"""
_FOUND = """\
### Found by fuzzing

{count} of them came from [`conformance fuzz`](fuzzing.md), or from probing round what it found. Each name
links to a script that needs only the framework, and prints what it got and what was expected. Where the docs
promise nothing sharper, the sentence is a general one.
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


def _particulars(bug: KnownBug) -> tuple[str, ...]:
    modes = ", ".join(f"`{mode}`" for mode in bug.modes).replace("`*`", "all").replace("`!", "not `")
    standing = _STANDINGS[_standing(bug)]
    return bug.remedy, modes, _versions(bug), f"[{standing}]({bug.report})" if bug.report else standing


def _script(backend: str, bug: KnownBug) -> Path:
    return PAGE.parents[1] / "adapters" / backend / "bugs" / f"{bug.name}.py"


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
    yield _CONVENTIONS
    yield _table(
        ("Backend", "Difference", "Remedy", "Fault", "Seen on"),
        *(
            (_who(name, each), each.summary, each.remedy, f"`{each.fault}`", _versions(each))
            for name, declarations in declared.items()
            for each in declarations.convention
        ),
    )
    yield _BUGS.format(**bug_counts())
    yield _table(
        ("Backend", "Bug", "What happens", "Remedy", "Modes", "Seen on", "Standing"),
        *(
            (_who(name, bug), bug.name, bug.summary, *_particulars(bug))
            for name, declarations in declared.items()
            for bug in declarations.bug
            if not _script(name, bug).exists()
        ),
    )
    entries = [(name, bug) for name, declarations in declared.items() for bug in declarations.bug]
    found = {
        script: (name, bug) for name, bug in reversed(entries) if (script := _script(name, bug)).exists()
    }
    yield _FOUND.format(count=len(found))
    yield _table(
        ("Backend", "Bug", "What happens", "What it contradicts", "Remedy", "Modes", "Seen on", "Standing"),
        *(
            (
                name,
                f"[{bug.name}](../{script.relative_to(PAGE.parents[1]).as_posix()})",
                bug.summary,
                " ".join((ast.get_docstring(ast.parse(script.read_text("utf-8"))) or "").split()),
                *_particulars(bug),
            )
            for script, (name, bug) in reversed(found.items())
        ),
    )


def page() -> str:
    return "\n".join(_sections())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
