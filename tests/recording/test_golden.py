"""The fixture, in a project of its own."""

import os
import subprocess
import sys
from pathlib import Path

import by_hand

TEST = """
import os, pytest, by_hand

@pytest.mark.parametrize("name", ["a/b"])
def test_step(conformance_golden, name):
    options = {"lr": float(os.environ["RATE"]), "steps": int(os.environ["STEPS"])}
    by_hand.train(None, record=conformance_golden, settings=by_hand.ADAM, **options)
"""


def test_golden_steps_are_recorded_only_by_flag_and_compared_on_every_run(tmp_path):
    (tmp_path / "test_model.py").write_text(TEST)

    def run(*flags, rate=0.01, steps=2):
        variables = {"RATE": str(rate), "STEPS": str(steps), "PYTHONPATH": str(Path(by_hand.__file__).parent)}
        variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command = [sys.executable, "-m", "pytest", "-p", "conformance.pytest_plugin", *flags]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        return done.returncode, done.stdout

    def stored():
        return {path: path.read_bytes() for path in (tmp_path / "golden").rglob("*.*") if path.is_file()}

    code, output = run()
    assert (code, "record them with --conformance-update" in output, stored()) == (1, True, {})
    assert run("--conformance-update")[0] == 0
    golden = stored()
    assert tmp_path / "golden" / "test_model" / "test_step[a%2Fb]" / "record.json" in golden
    assert run()[0] == 0
    code, output = run(rate=0.03)
    assert (code, "Adam.lr is 0.03 instead of 0.01" in output) == (1, True)
    assert run(steps=1)[0] == 1
    assert run("--conformance-update", steps=0)[0] == 1
    assert stored() == golden
