"""docs/tutorial-backend.md, followed from top to bottom as a reader would."""

import re
import shlex
from pathlib import Path

from harness import conformance
from manual import all_blocks


def portable(text):
    """Without blank lines, table rules and the digits that depend on the machine's rounding."""
    text = re.sub(r"score [0-7](\.\d+)? of 8", "score passes", text)
    text = re.sub(r"\d\.\d{6,}", lambda number: f"{float(number[0]):.4f}", text)
    return "".join(f"{line.rstrip()}\n" for line in text.splitlines() if line.strip(" ─"))


def edit(file, diff):
    old, new = (line[1:] for line in diff.splitlines())
    source = file.read_text("utf-8")
    assert source.count(old) == 1
    file.write_text(source.replace(old, new), "utf-8")


def run(command, shown):
    """The exit status, once the output is seen to start as the page shows. There `...` stands for lines."""
    program, *arguments = shlex.split(command)
    assert program == "conformance"
    done = conformance(*arguments)
    pattern = "(.*\n)*".join(map(re.escape, portable(shown).split("...\n")))
    assert re.match(pattern, portable(done.stdout)), done.stdout + done.stderr
    return done.returncode


def test_the_tutorial_gives_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapter, statuses = Path("tiny.py"), []
    for language, block in all_blocks("docs/tutorial-backend.md"):
        if language == "python":
            with adapter.open("a", encoding="utf-8") as file:
                file.write(block)
        elif language == "diff":
            edit(adapter, block)
        elif language == "toml":
            Path("tiny.toml").write_text(block, "utf-8")
        else:
            assert language == "console"
            statuses += [run(*part.split("\n", 1)) for part in re.split(r"(?m)^\$ ", block)[1:]]
    assert statuses == [0, 1, 0, 0, 0]
    assert "sgd-decay-outside-momentum" in Path("report.html").read_text("utf-8")
