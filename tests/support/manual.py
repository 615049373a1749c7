"""The examples in the docs, for tests to run."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return [text for its_language, text in all_blocks(page) if its_language == language]


def all_blocks(page):
    """The language and the text of each fenced block, in order."""
    return re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def commands(*programs):
    """Each different call of these programs in the shell blocks of the README and the docs, in order."""
    pages = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
    lines = (
        line
        for page in pages
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    )
    calls = (tuple(shlex.split(line, comments=True)) for line in lines)
    return list(dict.fromkeys(call for call in calls if set(split_variables(call)[1][:1]) & set(programs)))


def split_variables(call):
    """What a call sets in its environment, and its other words."""
    settings = list(takewhile(re.compile(r"[A-Z_]+=").match, call))
    return dict(setting.split("=", 1) for setting in settings), list(call[len(settings) :])
