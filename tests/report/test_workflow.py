"""The workflow's publishing step, run as GitHub would run it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from made_up import result, write

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / ".github" / "publish-report.sh"


@pytest.mark.parametrize(
    ("sessions", "ended", "status", "said"),
    [
        pytest.param("alpha_cpu", "success", 0, ["No failures in 1 judged result\n"], marks=pytest.mark.full),
        ("alpha_cpu keras_jax_cpu", "failure", 1, ["Not every session", "**keras_jax cpu**: NOT RUN"]),
    ],
)
def test_publishing(sessions, ended, status, said, tmp_path):
    write(tmp_path / "results" / "alpha_cpu" / "alpha-cpu", [result("a")])
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SESSIONS": sessions,
        "SESSIONS_ENDED": ended,
        "GITHUB_STEP_SUMMARY": "summary.md",
    }
    assert subprocess.run(["bash", SCRIPT], cwd=tmp_path, env=environment, check=False).returncode == status
    assert all(words in (tmp_path / "summary.md").read_text("utf-8") for words in said)
    assert sorted(path.suffix for path in (tmp_path / "report").iterdir()) == [
        ".html",
        ".json",
        ".md",
        ".xml",
    ]
