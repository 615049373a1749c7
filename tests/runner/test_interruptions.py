"""Runs and updates that are killed, run out of disk, or meet each other."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import unruly_adapter
from harness import conformance, conformance_on_a_full_disk
from manual import blocks

from conformance.cases import catalogue
from conformance.curation.references import check_references, update_references
from conformance.errors import InputError
from conformance.report.folders import read_runs
from conformance.report.writer import ResultWriter
from conformance.results.run import Run
from conformance.runner.case_files import load_cases

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")]
UNRULY, SELECTION = unruly_adapter.__file__, "adam/ and not scaler"


@pytest.fixture(autouse=True)
def pids(tmp_path, monkeypatch):
    (folder := tmp_path / "pids").mkdir()
    monkeypatch.setenv("UNRULY_PIDS", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: sorted({int(path.name.split()[0]) for path in folder.iterdir()})


def start(backend, out, selection=SELECTION):
    command = [sys.executable, "-m", "conformance", "run", backend, "-k", selection, "--out", out]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for(condition):
    for _ in range(12000):
        if condition():
            return
        time.sleep(0.005)
    pytest.fail("it never happened")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def written(out):
    return sum(path.read_bytes().count(b"\n") for path in out.rglob("results.jsonl"))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 20))])
def test_a_killed_run_keeps_what_finished_and_leaves_no_process(seed, pids, tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY", '{"lion/mlp": "hang"}')  # the last case, so the run cannot finish first
    chance = random.Random(seed)
    with start(UNRULY, tmp_path, f"({SELECTION}) or lion/mlp") as run:
        least = chance.randrange(1, 30)
        wait_for(lambda: written(tmp_path) >= least)
        time.sleep(chance.random() / 20)
        run.kill()
    (stored,) = read_runs([tmp_path])
    assert stored.interrupted
    assert len(stored.results) >= least
    assert {result.status for result in stored.results} <= {"pass", "unsupported"}
    wait_for(lambda: all(map(has_ended, pids())))


def test_a_hung_worker_follows_its_killed_runner(pids, tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY", '{"adam/mlp": "hang"}')
    with start(UNRULY, tmp_path, "adam/mlp") as run:
        wait_for(pids)
        run.kill()
    wait_for(lambda: all(map(has_ended, pids())))


@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_long_run_that_hangs_has_written_what_finished_and_can_be_stopped(stop, monkeypatch, tmp_path):
    monkeypatch.setenv("UNRULY", json.dumps({list(catalogue())[5]: "hang"}))
    command = [sys.executable, "-m", "conformance", "run", UNRULY, "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_for(lambda: written(tmp_path) >= 5)
            children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        finally:
            run.send_signal(getattr(signal, stop))
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == (130 if stop == "SIGINT" else -signal.SIGKILL)
    assert len(children) == min(len(os.sched_getaffinity(0)), 2)  # the worker, and a judge
    assert [each.case for each in read_runs([tmp_path])[0].results] == list(catalogue())[:5]
    wait_for(lambda: all(map(has_ended, children)))


def test_a_killed_worker_costs_one_result(pids, tmp_path):
    with start(UNRULY, tmp_path) as run:
        wait_for(lambda: written(tmp_path) >= 3)
        run.send_signal(signal.SIGSTOP)  # so that cases remain
        os.kill(pids()[0], signal.SIGKILL)
        run.send_signal(signal.SIGCONT)
    (stored,) = read_runs([tmp_path])
    assert not stored.interrupted
    assert [r.message.splitlines()[0] for r in stored.results if r.status == "error"] == [
        "the worker died of SIGKILL"
    ]


def test_a_full_disk_is_one_line_and_keeps_what_finished(tmp_path):
    run = conformance_on_a_full_disk(10_000, "run", "numpy", "-k", SELECTION, "--out", tmp_path)
    assert run.stderr == f"error: cannot write results to {tmp_path / 'numpy-cpu'}: File too large\n"
    (stored,) = read_runs([tmp_path])
    assert (run.returncode, stored.interrupted, stored.results[0].status) == (2, True, "pass")
    assert conformance("run", "numpy", "-k", "adam/mlp", "--out", tmp_path).returncode == 0  # on that cache


def test_two_backends_share_a_folder_and_a_cache(tmp_path):
    with start("numpy", tmp_path) as first, start(UNRULY, tmp_path) as second:
        assert (first.wait(), second.wait()) == (0, 0)
    ours, theirs = read_runs([tmp_path])
    assert [r.stages for r in ours.results] == [r.stages for r in theirs.results] != []


def test_a_second_run_of_one_backend_is_turned_away(pids, tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY", '{"adam/mlp": "hang"}')
    with start(UNRULY, tmp_path, "sgd/mlp or adam/mlp") as first:
        wait_for(lambda: written(tmp_path))
        second = conformance("run", UNRULY, "-k", "lion/mlp", "--out", tmp_path)
        first.kill()
    assert second.returncode == 2
    assert "another run is writing there" in second.stderr
    assert [result.case for result in read_runs([tmp_path])[0].results] == ["sgd/mlp"]


@pytest.mark.parametrize(
    ("first", "second", "is_refused"),
    [((1, 2), (2, 2), False), ((1, 2), (1, 2), True), ((1, 2), (1, 1), True), ((1, 1), (2, 2), True)],
)
def test_only_different_shards_write_side_by_side(first, second, is_refused, tmp_path):
    def writer(number, of):
        return ResultWriter(tmp_path, Run(backend="b", device="cpu", shards=of, shards_present=(number,)), [])

    running = writer(*first)
    with pytest.raises(InputError, match="another run is writing") if is_refused else nullcontext():
        writer(*second).close()
    running.close()
    writer(*second).close()


UPDATE_THAT_DIES = """
import os, sys
from pathlib import Path
from conformance.curation.references import update_references
from conformance.runner import case_files
among, steps = case_files.load_cases(Path(sys.argv[1])), iter(range(int(sys.argv[2])))
def die(event, arguments):
    changes = event in ("os.rename", "os.remove") or (event == "open" and arguments[2] & os.O_CREAT)
    if changes and ".references" in str(arguments[0]) and next(steps, None) is None:
        os._exit(9)
sys.addaudithook(die)
update_references(among.select(None), among, lambda: None, ())
"""


def test_an_update_killed_at_any_step_leaves_the_old_references_or_the_new(tmp_path):
    (example,) = blocks("docs/cases.md", "python")
    (old := tmp_path / "old.py").write_text(example)
    (new := tmp_path / "new.py").write_text(example.replace("3e-4", "4e-4"))
    update_references(load_cases(old).select(None), load_cases(old), lambda: None, ())
    whole = []
    for step in itertools.count():
        folder = new.with_suffix(".references")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(old.with_suffix(".references"), folder)
        status = subprocess.run([sys.executable, "-c", UPDATE_THAT_DIES, new, str(step)]).returncode
        (which,) = [
            file.stem
            for file in (old, new)
            if not list(check_references(load_cases(file).select(None), load_cases(new), lambda: None))
        ]
        whole.append((status, which))
        if status != 9:
            break
    assert list(dict.fromkeys(whole)) == [(9, "old"), (9, "new"), (0, "new")]
