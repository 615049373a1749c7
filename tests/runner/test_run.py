"""`conformance run` as a user meets it."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import unruly_adapter
from harness import conformance

UNRULY = unruly_adapter.__file__

# A process that a background job starts would ignore Ctrl-C.
WITH_CTRL_C = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("conformance", run_name="__main__")
"""


def results(folder):
    return {
        r["case"]: r for r in json.loads(conformance("report", folder, "--format", "json").stdout)["results"]
    }


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_passing_run_prints_a_table_and_stores_results(tmp_path):
    run = conformance("run", "numpy", "-k", "adamw/mlp or tf32/mlp", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "numpy cpu: 1 pass, 1 unsupported" in run.stdout
    stored = results(tmp_path / "results")
    assert stored["tf32/mlp"]["message"] == "the array API standard has no tf32"
    passed = stored["adamw/mlp"]
    assert [passed[key] for key in ("backend", "device", "mode", "status", "stage", "diagnosis")] == [
        "numpy",
        "cpu",
        "eager",
        "pass",
        None,
        [],
    ]
    assert passed["witnesses"] == ["torch", "jax"]


@pytest.mark.slow
def test_a_crash_or_hang_costs_one_result(tmp_path, monkeypatch):
    tricks = {
        "sgd/mlp": ("raise", "RuntimeError: kernel not found"),
        "adam/mlp": ("abort", "the worker died of SIGSEGV"),
        "adamw/mlp": ("exit", "the worker exited with 7"),
        "adamax/mlp": ("hang", "timed out after 3 s"),
        "nadam/mlp": ("junk", "the adapter broke its contract"),
    }
    monkeypatch.setenv("UNRULY", json.dumps({case: trick for case, (trick, _) in tricks.items()}))
    (pids := tmp_path / "pids").mkdir()
    monkeypatch.setenv("UNRULY_PIDS", str(pids))
    selection = " or ".join([*tricks, "sgd/nesterov", "adam/eps", "lion/mlp"])
    run = conformance("run", UNRULY, "-k", selection, "--timeout", 3, "--out", tmp_path)
    assert run.returncode == 1
    stored = results(tmp_path)
    for case, (_, message) in tricks.items():
        assert stored[case]["status"] == "error"
        assert stored[case]["message"].startswith(message)
    assert "unruly_adapter.py" in stored["adamax/mlp"]["message"]  # where it hung
    assert "Fatal Python error" in stored["adam/mlp"]["message"]
    assert "unruly_adapter.py" in stored["adam/mlp"]["message"]  # known bugs match on this stack
    assert "Check failed: it holds" in stored["adam/mlp"]["message"]  # ahead of a long native stack
    assert "threading.py" not in stored["adam/mlp"]["message"]
    assert stored["adam/eps"]["status"] == stored["lion/mlp"]["status"] == "pass"
    assert not any(is_alive(int(path.name.split()[0])) for path in pids.iterdir())


def test_ctrl_c_reports_what_finished_and_leaves_no_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY", json.dumps({"adam/mlp": "hang"}))
    monkeypatch.setenv("UNRULY_PIDS", str(tmp_path))
    command = [
        sys.executable,
        "-c",
        WITH_CTRL_C,
        "run",
        UNRULY,
        "-k",
        "sgd/mlp or adam/mlp",
        "--out",
        tmp_path,
    ]
    lines = tmp_path / "unruly-cpu" / "results.jsonl"
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
    ) as run:
        while run.poll() is None and not (list(tmp_path.glob("* hang")) and lines.read_text()):
            time.sleep(0.05)
        time.sleep(0.2)
        run.send_signal(signal.SIGINT)
        assert "INTERRUPTED after 1 of 2" in run.communicate()[0]
    assert run.returncode == 130
    assert not is_alive(int(next(tmp_path.glob("* hang")).name.split()[0]))
    assert conformance("report", tmp_path).returncode == 3


@pytest.mark.parametrize(
    ("selection", "status"),
    [
        ("sgd/mlp", 3),
        ("adam/mlp or tf32", 0),
        ("sgd/mlp or adam/mlp", 3),
        ("tf32", 3),
        ("adamw/mlp or adam/mlp", 1),
    ],
)
def test_exit_status(selection, status, tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY", json.dumps({"sgd/mlp": "idle", "adamw/mlp": "wrong loss"}))
    assert conformance("run", UNRULY, "-k", selection, "--out", tmp_path).returncode == status


def test_a_failure_explains_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY", json.dumps({"adamw/mlp": "wrong loss"}))
    printed = conformance("run", UNRULY, "-k", "adamw/mlp", "--out", tmp_path).stdout
    assert "FAIL  adamw/mlp  unruly cpu eager  step 1, stage forward\n  loss: " in printed
    assert "gradient and update are right\n  no known cause\n  rerun: conformance run " in printed


def test_the_rerun_command_runs_that_case_and_keeps_the_whole_run(tmp_path):
    conformance("run", "numpy", "-k", "sgd/mlp or adamw/mlp", cwd=tmp_path)
    whole = results(tmp_path / "results")
    conformance(*shlex.split(whole["adamw/mlp"]["rerun"])[1:], cwd=tmp_path)
    assert list(results(tmp_path / "rerun")) == ["adamw/mlp"]
    assert results(tmp_path / "results") == whole


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nunpy"], "did you mean 'numpy'"),
        (["numpy", "--mode", "eagre"], "did you mean 'eager'"),
        (["numpy", "-k", "adamw/mpl"], "did you mean 'adamw/mlp'"),
        (["numpy", "-k", "sgd/mlp or adamw/mpl"], "did you mean 'adamw/mlp'"),
        (["numpy", "--device", "cuda"], "runs on cpu only"),
        (["numpy", "--device", "../gpu"], "is no device"),
        (["numpy", "--known-bugs", "nowhere.toml"], "nowhere.toml"),
        (["numpy", "-k", "mnistnet", "--seeds", "1"], "small cases only"),
        (["numpy", "--seeds", "9-3"], "FIRST-LAST"),
        (["nowhere.py"], "no such file"),
    ],
)
def test_bad_input_is_one_line_and_keeps_earlier_results(arguments, cause, tmp_path):
    (earlier := tmp_path / "numpy-cpu").mkdir()
    (earlier / "results.jsonl").write_text("kept")
    run = conformance("run", *arguments, "--out", tmp_path)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert cause in run.stderr
    assert (earlier / "results.jsonl").read_text() == "kept"


def test_a_missing_framework_exits_2(tmp_path):
    adapter = tmp_path / "absent.py"
    adapter.write_text(Path(UNRULY).read_text().replace('("numpy",)', '("no-such-framework",)'))
    run = conformance("run", adapter, "--out", tmp_path)
    assert (run.returncode, run.stderr) == (
        2,
        "error: the unruly backend needs no-such-framework, which is not installed\n",
    )


def test_fresh_seeds_give_a_result_each(tmp_path):
    assert conformance("run", "numpy", "-k", "adamw/mlp", "--seeds", 3, "--out", tmp_path).returncode == 0
    stored = json.loads(conformance("report", tmp_path, "--format", "json").stdout)["results"]
    assert [result["seed"] for result in stored] == [1, 2, 3]
    assert len({result["stages"]["gradient"]["score"] for result in stored}) == 3


def test_a_range_of_seeds_and_the_rerun_of_one(tmp_path):
    conformance("run", "numpy", "-k", "adamw/mlp", "--seeds", "1001-1002", cwd=tmp_path)
    last = results(tmp_path / "results")["adamw/mlp"]
    again = conformance(*shlex.split(last["rerun"])[1:], cwd=tmp_path)
    assert (last["seed"], "numpy cpu: 1 pass" in again.stdout) == (1002, True)
    assert results(tmp_path / "rerun")["adamw/mlp"] == last


@pytest.mark.parametrize(
    ("what", "name"), [("cases", "adamw/mlp"), ("backends", "megengine"), ("faults", "gelu-tanh")]
)
def test_listing(what, name):
    assert name in [row["name"] for row in json.loads(conformance("list", what, "--json").stdout)]


def test_the_same_checks_run_under_pytest(tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY", json.dumps({"adam/eps": "wrong loss"}))
    selection = (
        "adamw/mlp or tf32/mlp or (adam/eps and not scaler and not nadam and not radam and not sparse)"
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--pyargs",
        "conformance.suite",
        f"--conformance-backend={UNRULY}",
    ]
    run = subprocess.run(
        [*command, "-k", f"({selection}) and not scaler"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        check=False,
    )
    assert "1 failed, 1 passed, 1 skipped" in run.stdout
    assert "FAIL  adam/eps  unruly cpu eager  step 1, stage forward" in run.stdout
