import json
import shutil
from pathlib import Path

import pytest
from harness import conformance

# Written by `conformance run`. Every later release has to open it.
SAMPLE = Path(__file__).parent / "samples" / "format-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "my results")


def test_the_stored_sample_opens_whole():
    report = json.loads(conformance("report", SAMPLE, "--format", "json").stdout)
    stored = [
        json.loads(line)
        for path in sorted(SAMPLE.glob("*/*.jsonl"))
        for line in path.read_text("utf-8").splitlines()
    ]
    assert report["format"] == 1
    assert all(
        read.items() >= written.items() for read, written in zip(report["results"], stored, strict=True)
    )
    assert {result["status"] for result in stored} == {"pass", "known", "unsupported", "fail"}


def test_the_table_has_a_column_per_backend(folder):
    report = conformance("report", folder)
    assert report.returncode == 1
    assert report.stdout.splitlines()[1].split() == ["cases", "torch", "cpu", "unruly", "cpu"]
    assert "Known bugs\n  torch: foreach-nesterov-gradient" in report.stdout


def test_strict_and_output_file(folder, tmp_path):
    assert conformance("report", folder / "torch-cpu").returncode == 0
    report = conformance("report", folder / "torch-cpu", "--strict", "-o", tmp_path / "report.txt")
    assert (report.returncode, report.stdout) == (1, "")
    assert "1 known" in (tmp_path / "report.txt").read_text("utf-8")


def test_a_folder_named_twice_counts_once(folder):
    assert conformance("report", folder, folder / "torch-cpu").stdout == conformance("report", folder).stdout


def test_a_line_that_a_killed_run_left_unfinished_is_not_a_result(folder):
    lines = folder / "torch-cpu" / "results.jsonl"
    lines.write_bytes(lines.read_bytes()[:-20])
    report = conformance("report", folder / "torch-cpu")
    assert report.returncode == 3
    assert "INTERRUPTED after 2 of 3" in report.stdout


def test_runs_against_different_references_are_labelled(folder):
    run = folder / "torch-cpu" / "run.json"
    run.write_text(json.dumps(json.loads(run.read_text()) | {"references": "other"}))
    assert "different references" in conformance("report", folder).stdout


def test_a_backend_that_did_not_run_is_shown_and_is_no_pass(tmp_path):
    (tmp_path / "run.json").write_text(
        '{"format": 1, "backend": "megengine", "device": "cpu", "not_run": "no [wheel]"}'
    )
    report = conformance("report", tmp_path)
    assert (report.returncode, report.stdout) == (3, "megengine cpu: NOT RUN: no [wheel]\n")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("run.json", '{"format": 2}', "format 2 is newer"),
        ("run.json", "", "run.json: damaged"),
        ("results.jsonl", '{"case": 1}\n', "results.jsonl, line 1: damaged"),
    ],
)
def test_unreadable_results_exit_2(folder, file, content, cause):
    (folder / "torch-cpu" / file).write_text(content)
    report = conformance("report", folder, "--format", "json")
    assert (report.returncode, report.stdout) == (2, "")
    assert cause in report.stderr


def test_a_folder_without_results_exits_2(tmp_path):
    report = conformance("report", tmp_path)
    assert report.returncode == 2
    assert "no results here" in report.stderr
