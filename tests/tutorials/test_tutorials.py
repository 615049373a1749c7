"""Follows each tutorial as its reader would: saves the files, makes the edits and runs the commands.

The commands run in this process, so that no framework is imported twice.
"""

import doctest
import io
import re
import runpy
import shlex
import shutil
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest
from manual import all_blocks

from conformance.cli import main

# Sizes of differences and counts of differing elements depend on how the CPU rounds, and times on its speed.
MEASURED = re.compile(r" in \d+\.\d+s.*|\d+\.\d+(e-?\d+)?|\d+e-?\d+|\d+(?= of [\d,]+ elements)")


NEEDS = {"tutorial-step": [], "tutorial-loop": [], "tutorial-port": ["flax", "optax"]}


@pytest.mark.parametrize(("page", "needs"), NEEDS.items(), ids=NEEDS)
@pytest.mark.usefixtures("torch")
def test_a_tutorial_prints_what_it_shows(page, needs, tmp_path, monkeypatch):
    for package in needs:
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    actions = {"python": save, "toml": save, "diff": edit, "console": run_session}
    blocks = all_blocks(f"docs/{page}.md")
    assert blocks[-1][0] == "console"
    for language, text in blocks:
        actions[language](text)


def save(text):
    Path(re.match(r"# (\S+)\n", text)[1]).write_text(text, "utf-8")


def edit(diff):
    old, new = (
        "".join(f"{line[1:]}\n" for line in diff.splitlines() if not line.startswith(sign)) for sign in "+-"
    )
    (file,) = [file for file in Path().glob("*.py") if old in file.read_text("utf-8")]
    file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")


def run_session(session):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE):
        with redirect_stdout(io.StringIO()) as printed:
            run(*shlex.split(command))
        is_shown = doctest.OutputChecker().check_output(
            without_measures(shown), without_measures(printed.getvalue()), doctest.ELLIPSIS
        )
        assert is_shown, f"$ {command}\n{printed.getvalue()}\nbut the page shows:\n{shown}"


def run(program, *arguments):
    try:
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        elif program == "pytest":
            quiet = ["--color=no", "-p", "no:warnings", "-p", "no:unraisableexception"]
            pytest.main([*arguments, "--basetemp=scratch", *quiet])
        else:
            assert program == "conformance"
            with suppress(SystemExit):
                main(arguments)
    finally:  # or the next command would not see an edit
        shutil.rmtree("__pycache__", ignore_errors=True)
        for file in Path().glob("*.py"):
            sys.modules.pop(file.stem, None)


def without_measures(output):
    """A fitted value is no accident of rounding, so it has to be as shown."""
    lines = output.splitlines(keepends=True)
    return "".join(line if "fits:" in line else MEASURED.sub("#", line) for line in lines)
