"""A run in shards or under pytest-xdist reports as one run does."""

import json
import subprocess
import sys

import pytest
from harness import conformance, conformance_from_scratch

pytestmark = pytest.mark.slow

SELECTION = "lion/ or tf32/"


def report(*folders):
    printed = conformance("report", *folders, "--format", "json")
    content = json.loads(printed.stdout)
    for run in content["runs"]:
        run.pop("started")
    return printed.returncode, content


def run(out, *options, command=conformance):
    done = command("run", "numpy", "-k", SELECTION, "--out", out, *options)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    run(out := tmp_path_factory.mktemp("single"))
    status, content = report(out)
    assert len(content["results"]) > 6
    return status, content


def test_shards_from_several_machines_merge_into_the_single_run(single, tmp_path):
    run(tmp_path / "a", "--shard", "3/3")
    run(tmp_path / "a", "--shard", "1/3")
    status, partial = report(tmp_path / "a")
    assert (status, partial["runs"][0]["interrupted"]) == (3, True)
    run(tmp_path / "b", "--shard", "2/3", command=conformance_from_scratch)  # with another hash seed
    assert report(tmp_path / "a", tmp_path / "b") == single


def test_pytest_xdist_gives_the_single_run(single, tmp_path):
    options = ["--conformance-backend=numpy", f"--conformance-out={tmp_path}", "-n2", "-k", SELECTION]
    command = [sys.executable, "-m", "pytest", "--pyargs", "conformance.suite", *options]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert report(tmp_path) == single


def test_a_run_replaces_one_that_was_split_otherwise(single, tmp_path):
    run(tmp_path, "--shard", "1/2")
    run(tmp_path)
    assert report(tmp_path) == single
    run(tmp_path, "--shard", "1/2")
    assert [run["shards"] for run in report(tmp_path)[1]["runs"]] == [2]


def test_shards_of_different_selections_stay_apart(tmp_path):
    run(tmp_path, "--shard", "1/2")
    run(tmp_path, "--shard", "2/2", "-k", "lion/")
    assert [run["interrupted"] for run in report(tmp_path)[1]["runs"]] == [True, True]


@pytest.mark.parametrize(
    ("shard", "cause"),
    [("0/2", "write I/N"), ("3/2", "write I/N"), ("half", "write I/N"), ("1/99", "too few")],
)
def test_a_bad_shard_is_refused(shard, cause, tmp_path):
    done = conformance("run", "numpy", "-k", SELECTION, "--shard", shard, cwd=tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr
