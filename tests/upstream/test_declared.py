import re
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.runner.backends import installed_versions, load_adapter
from conformance.runner.known_bugs import read_declarations

SCRIPTS = Path(__file__).parents[2] / "adapters"


@pytest.mark.parametrize("framework", ["jax", "keras", "megengine", "mlx", "torch", "torchrec"])
def test_every_declared_bug_has_a_reproduction(framework):
    source = Path(__file__).with_name(f"test_{framework}_bugs.py").read_text("utf-8")
    adapter = load_adapter("keras_jax" if framework == "keras" else framework)
    declared = {bug.name for bug in read_declarations(adapter.declarations).bug}
    scripts = {script.stem for script in SCRIPTS.glob(f"{framework}/bugs/*.py")}
    assert {*re.findall(r'\bbug\("(.+?)"', source), *scripts} == declared


@pytest.mark.full
@pytest.mark.parametrize(
    "script",
    [
        pytest.param(
            script, marks=[pytest.mark.megengine] * (script.parents[1].name == "megengine"), id=script.stem
        )
        for script in sorted(SCRIPTS.glob("*/bugs/*.py"))
    ],
)
def test_a_script_fails_while_its_bug_is_due(script):
    pytest.importorskip(backend := script.parents[1].name)
    adapter = load_adapter(backend)
    bug = next(bug for bug in read_declarations(adapter.declarations).bug if bug.name == script.stem)
    if not bug.is_due(installed_versions(adapter)):
        pytest.skip("the bug was seen on other versions")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    if bug.intermittent and not ran.returncode:
        pytest.skip("it depends on the machine or on chance")
    is_declared_error = bug.error and (re.search(bug.error, ran.stderr) or ran.returncode < 0)
    assert is_declared_error or ("expected" in ran.stdout and "AssertionError" in ran.stderr), ran
