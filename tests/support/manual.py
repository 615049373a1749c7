"""The examples in the docs, for tests to run."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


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
    return list(dict.fromkeys(call for call in calls if call[:1] and call[0] in programs))
