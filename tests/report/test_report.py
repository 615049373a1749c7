import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import conformance_on_a_full_disk
from made_up import FORMATS, SAMPLE, conformance, result, write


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
    assert report.exit_code == 1
    assert report.stdout.splitlines()[1].split() == ["cases", "torch", "cpu", "unruly", "cpu"]
    assert "Known bugs\n  torch: foreach-nesterov-gradient" in report.stdout


def test_strict_and_output_file(folder, tmp_path):
    assert conformance("report", folder / "torch-cpu").exit_code == 0
    report = conformance("report", folder / "torch-cpu", "--strict", "-o", tmp_path / "report.txt")
    assert (report.exit_code, report.stdout) == (1, "")
    assert "1 known" in (tmp_path / "report.txt").read_text("utf-8")


def test_a_folder_named_twice_counts_once(folder):
    assert conformance("report", folder, folder / "torch-cpu").stdout == conformance("report", folder).stdout


def test_a_line_that_a_killed_run_left_unfinished_is_not_a_result(folder):
    lines = folder / "torch-cpu" / "results.jsonl"
    lines.write_bytes(lines.read_bytes()[:-20])
    report = conformance("report", folder / "torch-cpu")
    assert report.exit_code == 3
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
    assert (report.exit_code, report.stdout) == (3, "megengine cpu: NOT RUN: no [wheel]\n")


@pytest.mark.parametrize(("unavailable", "status", "tag"), [(False, 3, "error"), (True, 0, "skipped")])
def test_beside_passes_only_an_unavailable_backend_may_be_missing(unavailable, status, tag, tmp_path):
    for side, day in (("old", "2026-03-01"), ("new", "2026-03-02")):
        write(tmp_path / side / "a", [result("a")], started=day)
        write(tmp_path / side / "b", [], "beta", not_run="why", unavailable=unavailable, started=day)
    report = conformance("report", tmp_path / "new", "--format", "junit")
    assert report.exit_code == conformance("diff", tmp_path / "old", tmp_path / "new").exit_code == status
    assert f'<{tag} message="NOT RUN: why"' in report.stdout


def test_a_run_behind_a_link_is_read_once(tmp_path):
    write(tmp_path / "a", [result("a")])
    (tmp_path / "elsewhere").symlink_to(SAMPLE)
    (tmp_path / "latest").symlink_to("a")
    (tmp_path / "a" / "up").symlink_to("..")
    runs = json.loads(conformance("report", tmp_path, "--format", "json").stdout)["runs"]
    assert sorted(run["backend"] for run in runs) == ["alpha", "torch", "unruly"]


def test_a_folder_that_cannot_be_read_is_not_passed_over(folder, monkeypatch):
    def scandir(path, real=os.scandir):  # permissions would not stop root
        if Path(path).name == "unruly-cpu":
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    report = conformance("report", folder)
    assert (report.exit_code, report.stderr) == (2, f"error: {folder / 'unruly-cpu'}: Permission denied\n")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("run.json", '{"format": 2}', "format 2 is newer"),
        ("run.json", "", "run.json: damaged"),
        pytest.param("run.json", '{"x":' + "[" * 100_000, "run.json: damaged", id="nested"),
        ("results.jsonl", '{"case": 1}\n', "results.jsonl, line 1: damaged"),
    ],
)
def test_unreadable_results_exit_2(folder, file, content, cause):
    (folder / "torch-cpu" / file).write_text(content)
    report = conformance("report", folder, "--format", "json")
    assert (report.exit_code, report.stdout) == (2, "")
    assert cause in report.stderr


def test_a_folder_without_results_exits_2(tmp_path):
    report = conformance("report", tmp_path)
    assert report.exit_code == 2
    assert "no results here" in report.stderr
    assert "not a folder" in conformance("report", SAMPLE / "torch-cpu" / "run.json").stderr


@pytest.mark.parametrize(
    ("name", "form"),
    [("r.HTML", "html"), ("r.md", "markdown"), ("r.json", "json"), ("r.xml", "junit"), ("r", "terminal")],
)
def test_the_output_s_extension_is_the_default_format(name, form, tmp_path):
    for options, expected in {(): form, ("--format", "terminal"): "terminal"}.items():
        conformance("report", SAMPLE, "-o", tmp_path / name, *options)
        assert (tmp_path / name).read_bytes() == conformance(
            "report", SAMPLE, "--format", expected
        ).stdout_bytes


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_opens_the_stored_sample_and_exits_alike(form, tmp_path):
    printed = conformance("report", SAMPLE, "--format", form)
    assert conformance("report", SAMPLE, "--format", form, "-o", tmp_path / "out").exit_code == 1
    assert printed.exit_code == 1
    assert (tmp_path / "out").read_text("utf-8") == printed.stdout
    assert "foreach-nesterov-gradient" in printed.stdout


def test_reports_need_no_framework_and_no_utf8_locale():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "megengine", "mlx", "keras"]))
sys.stdout.reconfigure(encoding="ascii")
from conformance.cli import main
for arguments in [["diff", sys.argv[1]], *(["report", "--format", form] for form in {FORMATS})]:
    try:
        main([*arguments, sys.argv[1]])
    except SystemExit as end:
        print(end.code, end="", file=sys.stderr)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, SAMPLE], capture_output=True, encoding="utf-8", check=False
    )
    assert done.stderr == "311111"
    assert "±" in done.stdout


def test_a_failed_report_leaves_the_earlier_one(folder, tmp_path):
    earlier = tmp_path / "out" / "report.html"
    earlier.parent.mkdir()
    earlier.write_text("earlier")
    assert conformance("report", tmp_path / "nothing", "-o", earlier).exit_code == 2

    failed = conformance_on_a_full_disk(1000, "report", folder, "-o", earlier)
    assert (failed.returncode, failed.stderr) == (2, f"error: {earlier}: cannot write: File too large\n")
    assert [path.read_text() for path in earlier.parent.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("output", "cause"),
    [("torch-cpu/run.json", "result files"), ("torch-cpu", "directory"), ("no/such.html", "No such")],
)
def test_a_bad_output_exits_2_and_harms_nothing(folder, output, cause):
    failed = conformance("report", folder, "-o", folder / output)
    assert (failed.exit_code, cause in failed.stderr) == (2, True)
    assert conformance("report", folder).stdout == conformance("report", SAMPLE).stdout


def test_an_output_keeps_its_link_and_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    conformance("report", SAMPLE, "-o", tmp_path / "link")
    assert "torch cpu" in (tmp_path / "real").read_text("utf-8")
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
