"""Writes porting.md from the adapters' declarations: `python docs/porting.py`."""

import ast
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, get_args

from conformance.faults.written import SYMBOLS
from conformance.results.guide import Bug, Difference, Standing
from conformance.runner import guide
from conformance.runner.known_bugs import read_declarations
from conformance.spec.declarations import Convention, Declarations, KnownBug

PAGE = Path(__file__).resolve().with_suffix(".md")
_ROOT = PAGE.parents[1]

_INTRODUCTION = """\
# Where the frameworks differ

If you port a model and give the new framework the same hyperparameters, it may still take another step.
This page lists every such difference that the suite knows, with the remedy if there is one. Differences are
measured against the [spec](glossary.md#spec), which follows PyTorch, with all other arguments at their
defaults.

- [Conventions](#conventions) are other formulas that a framework has by design.
- [Translations](#translations) are the same step in other words: BatchNorm's `momentum`, a default, a layout.
- [Known bugs](#known-bugs) are mistakes.

The suite recognises a convention or a bug by its effect, on any version of the framework. "Seen on" lists the
versions on which it was observed. Its remedy is run too, in the backend's `remedied` mode or in a test.

This page is generated from the adapters' [declarations](declarations.md) by `python docs/porting.py`.
"""

_CONVENTIONS = """\
## Conventions

A convention is another formula that a framework has by design. The suite judges that framework in full
against its own formula, which is the [fault](faults.md) named in the table.

{symbols}
"""

_TRANSLATIONS = """\
## Translations

A translation is what you write in another framework to take the spec's step. The adapters do the same, so no
result shows these differences. For each backend, the first table has the arguments and slots that mean
something else, and the defaults that differ. Default learning rates are left out.
"""

_BUGS = """\
## Known bugs

Each of these {total} bugs has a reproduction that does not use this package, to which its name links.
`pytest tests/upstream` runs the reproductions for the frameworks that are installed, and expects each to
fail. The last column says how certain it is that each is a bug:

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
_FRAMEWORKS = {"jax": "JAX", "keras": "Keras", "megengine": "MegEngine", "mlx": "MLX", "torch": "PyTorch"}


class _Listed(NamedTuple):
    adapter: str
    backend: str
    bug: Bug
    script: Path | None

    @property
    def contradicts(self) -> str:
        """Only the script of a bug that fuzzing found has a docstring."""
        return " ".join((ast.get_docstring(ast.parse(self.bug.script)) or "").split())

    @property
    def name(self) -> str:
        if not self.script:
            return self.bug.name
        return f"[{self.bug.name}](../{self.script.relative_to(_ROOT).as_posix()})"


def _table(*rows: tuple[str, ...]) -> str:
    header, *body = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body]) + "\n"


def _who(name: str, entry: Convention | KnownBug) -> str:
    return name if entry.backend == "*" else entry.backend


def _formulas(difference: Difference) -> tuple[str, str]:
    return difference.standard.replace("\n", "<br>"), difference.formula.replace("\n", "<br>")


def _particulars(bug: Bug) -> tuple[str, ...]:
    standing = f"[{bug.standing}]({bug.report})" if bug.report else bug.standing
    return bug.remedy, bug.modes or "all", bug.versions, standing


def _file(adapter: str) -> Path:
    return _ROOT / "adapters" / adapter / "declarations.toml"


def _declared() -> dict[str, Declarations]:
    files = sorted(_ROOT.glob("adapters/*/declarations.toml"))
    return {path.parent.name: read_declarations(path) for path in files}


def _bugs() -> Iterator[_Listed]:
    for name, declared in _declared().items():
        scripts = guide.scripts_beside(_file(name))
        for entry in declared.bug:
            script = scripts.get(entry.name)
            yield _Listed(name, _who(name, entry), guide.bug(entry, script), script)


def bug_counts() -> dict[str, int]:
    """Entries with one report, or with one name in one file, are one bug."""
    standings = [*{x.bug.report or (x.adapter, x.bug.name): x.bug.standing for x in _bugs()}.values()]
    confirmed, reported, ours = map(standings.count, get_args(Standing))
    return {"total": len(standings), "confirmed": confirmed, "reported": reported, "ours": ours}


def _conventions() -> Iterator[str]:
    yield _CONVENTIONS.format(symbols=textwrap.fill(f"In the formulas, {SYMBOLS}", 110))
    for name, declared in _declared().items():
        if declared.convention:
            yield f"### Conventions of {_FRAMEWORKS.get(name, name)}\n"
            yield _table(
                ("Subject", "Difference", "Standard", "Here", "Remedy", "Fault", "Seen on"),
                *(_convention(entry) for entry in declared.convention),
            )


def _convention(entry: Convention) -> tuple[str, ...]:
    each = guide.convention(entry)
    limits = ("" if entry.backend == "*" else f"`{entry.backend}`", each.modes)
    subject = ", in ".join(filter(None, (each.subject, *limits)))
    return subject, each.summary, *_formulas(each), each.remedy, f"`{each.fault}`", each.versions


def _translations() -> Iterator[str]:
    yield _TRANSLATIONS
    for name, declared in _declared().items():
        translations = [guide.translation(entry) for entry in declared.translation]
        if translations:
            yield f"### Translations to {_FRAMEWORKS.get(name, name)}\n"
        if meanings := [(x.subject, *_formulas(x), x.remedy) for x in translations if x.formula]:
            yield _table(("Subject", "Standard", "Here", "Remedy"), *meanings)
        if spellings := [(x.subject, x.remedy) for x in translations if not x.formula]:
            yield _table(("Subject", "How"), *spellings)


def _known_bugs() -> Iterator[str]:
    bugs = list(_bugs())
    yield _BUGS.format(**bug_counts())
    yield _table(
        ("Backend", "Bug", "What happens", "Remedy", "Modes", "Seen on", "Standing"),
        *((x.backend, x.name, x.bug.summary, *_particulars(x.bug)) for x in bugs if not x.contradicts),
    )
    found = {x.script: x for x in reversed(bugs) if x.contradicts}  # the first entry of each
    yield _FOUND.format(count=len(found))
    yield _table(
        ("Backend", "Bug", "What happens", "What it contradicts", "Remedy", "Modes", "Seen on", "Standing"),
        *(
            (x.adapter, x.name, x.bug.summary, x.contradicts, *_particulars(x.bug))
            for x in reversed(found.values())
        ),
    )


def page() -> str:
    return "\n".join([_INTRODUCTION, *_conventions(), *_translations(), *_known_bugs()])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
