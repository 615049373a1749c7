"""Reports on the results of checks of a user's own model."""

import json
from xml.etree import ElementTree

import pytest
from made_up import FORMATS, SAMPLE, checked, conformance, write_check
from msgspec.structs import replace

from conformance.results.check import LayerScores
from conformance.results.finding import Finding


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("status", "exit_code"), [("pass", 0), ("fail", 1), ("inconclusive", 3)])
def test_a_check_counts_in_every_format(form, status, exit_code, tmp_path):
    file = write_check(tmp_path / "my step.json", checked({"a": 1}, status=status))
    for sources in ([file], [SAMPLE / "torch-cpu", file]):
        report = conformance("report", *sources, "--format", form)
        assert (report.exit_code, "my step.json" in report.stdout) == (exit_code, True)


def test_json_has_the_whole_result_and_junit_its_verdict(tmp_path):
    file = write_check(tmp_path / "step.json", check := checked({"a": 99}, diagnosis=("a detach",)))
    (reported,) = json.loads(conformance("report", file, file, "--format", "json").stdout)["checks"]
    assert reported == {"title": "step.json", "result": json.loads(check.to_json())}
    root = ElementTree.fromstring(conformance("report", file, "--format", "junit").stdout)
    assert (root.get("failures"), root.find(".//failure").get("message")) == ("1", "a detach")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_output_that_windows_redirected_reads_the_same(encoding, tmp_path):
    file = write_check(tmp_path / "step.json", checked({"a": 99}, diagnosis=("off by ± 1",)))
    clean = conformance("report", file).stdout
    file.write_text(file.read_text("utf-8") + "\r\n", encoding)
    assert conformance("report", file).stdout == clean


def test_a_report_names_no_folder_of_the_user(tmp_path):
    check = checked({"a": 99}, notes=("the map is in /home/someone/secret/map.found.toml",))
    assert (
        "someone"
        not in conformance("report", write_check(tmp_path / "a.json", check), "--format", "html").stdout
    )


def test_a_finding_names_no_folder_either_as_a_row_or_in_its_layer(tmp_path):
    found = Finding(stage="forward", tensor="a", ok=False, message="see /home/someone/secret/model.py")
    check = replace(checked({"a": 99}), rows=(found,), layers=(LayerScores("a", {"forward": found}),))
    printed = conformance("report", write_check(tmp_path / "a.json", check), "--format", "json").stdout
    assert ("someone" in printed, printed.count("model.py")) == (False, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "nor what a check prints with --json"),
        ("FAIL  step: stage gradient", "nor what a check prints with --json"),
        ('{"format": 1, "runs": []}', "nor what a check prints with --json"),
        ('{"format": 2, "check": "new"}', "format 2 is newer"),
        ('{"check": "step", "status": "fine", "rows": []}', "damaged"),
        pytest.param('{"x":' + "[" * 100_000, "damaged", id="nested"),
        (None, "No such file"),
    ],
)
def test_another_file_is_refused(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "step.json").write_text(content)
    report = conformance("report", tmp_path / "step.json")
    assert (report.exit_code, "step.json: " in report.stderr, cause in report.stderr) == (2, True, True)


def test_a_report_does_not_replace_its_check(tmp_path):
    file = write_check(tmp_path / "step.json", check := checked({"a": 1}))
    assert conformance("report", file, "-o", file).exit_code == 2
    assert file.read_text("utf-8") == check.to_json()
