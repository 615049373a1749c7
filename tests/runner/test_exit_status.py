"""Exit 0 means that what was asked for was shown."""

import json
import subprocess
import sys

import pytest
import unruly_adapter
from harness import conformance

from conformance.cases import catalogue
from conformance.report.folders import read_runs
from conformance.runner.backends import load_adapter
from conformance.runner.plan import asked_for, plan

pytestmark = pytest.mark.slow

UNRULY = unruly_adapter.__file__
BOTH = ["--mode", "eager", "--mode", "slow"]

SITUATIONS = {
    "a named mode never engages": ({"slow": "idle"}, BOTH, 3),
    "a named mode has nothing to do": ({"slow": "refuse"}, BOTH, 3),
    "a mode that --all adds to a selection has nothing to do": ({"slow": "refuse"}, ["--all"], 0),
    "a mode that --all adds is wrong": ({"slow": "wrong loss"}, ["--all"], 1),
    "one case is inconclusive": ({"lion/fresh": "idle"}, [], 3),
    "one case is unsupported": ({"lion/fresh": "refuse"}, BOTH, 0),
    "every case is unsupported": ({"eager": "refuse"}, [], 3),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_run_report_and_pytest_agree(situation, tmp_path, monkeypatch):
    tricks, options, status = SITUATIONS[situation]
    monkeypatch.setenv("UNRULY", json.dumps(tricks))
    selection = ["-k", "(lion/mlp or lion/fresh)"]
    assert conformance("run", UNRULY, *options, *selection, cwd=tmp_path).returncode == status
    assert conformance("report", "results", cwd=tmp_path).returncode == status
    options = [option.replace("--", "--conformance-") for option in ["--backend", UNRULY, *options]]
    command = [sys.executable, "-m", "pytest", "--pyargs", "conformance.suite", *options, *selection]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status, done.stdout
    assert ("inconclusive, so the exit status is 3" in done.stdout) == (status == 3)


def test_a_backend_that_only_meets_a_known_crash_has_shown_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY", '{"lion/mlp": "raise"}')
    (tmp_path / "ours.toml").write_text('[[bug]]\nname = "gone"\nsummary = ""\nerror = "kernel not found"')
    run = ("run", UNRULY, "--known-bugs", "ours.toml", "-k")
    alone = conformance(*run, "lion/mlp", cwd=tmp_path)
    assert (alone.returncode, "1 known; NOTHING SHOWN" in alone.stdout) == (3, True)
    assert conformance(*run, "lion/mlp or sgd/mlp", cwd=tmp_path).returncode == 0


def test_a_report_beside_a_run_that_is_wholly_unsupported(tmp_path):
    conformance("run", "numpy", "-k", "tf32/mlp", "--out", tmp_path)
    conformance("run", UNRULY, "-k", "sgd/mlp", "--out", tmp_path)
    report = conformance("report", tmp_path)
    assert (report.returncode, "numpy cpu: 1 unsupported; NOTHING SHOWN" in report.stdout) == (3, True)


def test_shards_owe_a_named_mode_together(tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY", '{"slow": "refuse"}')
    for shard in ("1/2", "2/2"):
        run = conformance("run", UNRULY, *BOTH, "-k", "sgd/mlp or lion/mlp", "--shard", shard, cwd=tmp_path)
        assert run.returncode == 0
    assert len(read_runs([tmp_path])) == 1
    assert "NOTHING SHOWN: no step was judged in the mode slow" in conformance("report", tmp_path).stdout


@pytest.mark.parametrize("backend", ["torch", "jax", "megengine", UNRULY])
@pytest.mark.parametrize("family", ["linear/plain", "lion/", "adam"])
def test_every_mode_takes_some_of_any_selection(backend, family):
    adapter, cases = load_adapter(backend), [case for name, case in catalogue().items() if family in name]
    whole = plan(adapter, "cpu", list(catalogue().values()), every_mode=True)
    planned = plan(adapter, "cpu", cases, every_mode=True)
    assert {mode for _, mode in planned} == {mode for _, mode in whole}
    assert {case for case, _ in planned} == set(cases)
    assert set(asked_for(whole, (), catalogue().values())) == {mode for _, mode in whole}
    assert asked_for(planned, (), cases) == ()
