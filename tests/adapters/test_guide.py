import re
from pathlib import Path

import pytest
from harness import conformance

DOCS = Path(__file__).parents[2] / "docs"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)[1]


def test_the_adapter_in_the_guide_runs(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "tiny.py").write_text(block("adapters.md", "python"), "utf-8")
    run = conformance("run", "tiny.py", "-k", "linear/plain or linear/square or adamw/mlp", cwd=tmp_path)
    assert "tiny cpu: 2 pass, 1 unsupported" in run.stdout, run.stdout + run.stderr


def test_the_declarations_in_the_manual_are_accepted(tmp_path):
    (tmp_path / "ours.toml").write_text(block("running.md", "toml"), "utf-8")
    run = conformance("run", "numpy", "-k", "adamw/mlp", "--known-bugs", "ours.toml", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
