"""Nothing doubtful passes unremarked, in any format."""

import json

import pytest
from made_up import FORMATS, INSTALLED, conformance, result, write

from conformance.report.folders import read_runs
from conformance.report.view import Report

DOUBTS = {
    "INTERRUPTED after 2 of 5": {"planned": 5},
    "MISSING SHARDS: only 2 of 3": {"shards": 3, "shards_present": (2,)},
    f"OTHER REFERENCES: 0123, not the installed {INSTALLED}": {"references": "0123"},
    "OLD: started 28 days before the newest run": {"started": "2026-02-01T11:00:00Z"},
    "MIXED: 2 results of 1 planned": {"planned": 1},
}
TWO = [result("a"), result("b")]


@pytest.mark.parametrize("form", FORMATS)
def test_each_doubt_is_labelled_and_sound_runs_are_not(form, tmp_path):
    write(tmp_path / "sound", TWO)
    sound = conformance("report", tmp_path, "--format", form).stdout
    assert "2026-03-01" in sound
    for number, fields in enumerate(DOUBTS.values()):
        write(tmp_path / str(number), TWO, f"backend{number}", **fields)
    write(tmp_path / "absent", [], "absent", not_run="no wheel")
    doubtful = conformance("report", tmp_path, "--format", form)
    assert doubtful.exit_code == 3
    for label in [*DOUBTS, "NOT RUN: no wheel"]:
        assert label in doubtful.stdout
        assert label.split(":")[0] not in sound


def test_references_are_held_to_each_other_when_none_are_installed(tmp_path):
    write(tmp_path / "a", TWO, references="1")
    assert not Report(read_runs([tmp_path])).columns[0].labels
    write(tmp_path / "b", TWO, "beta", references="2")
    report = Report(read_runs([tmp_path]))
    assert [[label.kind for label in column.labels] for column in report.columns] == [
        ["other-references"]
    ] * 2
    assert report.verdict == "No failures in 4 judged results; warnings on 2 runs"
    assert report.pair_title(report.pairs[0]) == "alpha cpu / beta cpu (different references)"


@pytest.mark.parametrize(
    ("difference", "title"),
    [
        ({"versions": {"alpha": "2.0"}, "hardware": "Darwin arm64"}, "alpha cpu (alpha 2.0)"),
        ({"hardware": "Darwin arm64"}, "alpha cpu (Darwin arm64)"),
        ({"started": "2026-03-01T15:00:00+02:00"}, "alpha cpu (2026-03-01 13:00:00 UTC)"),
        ({}, "alpha cpu #2"),
    ],
)
def test_two_runs_of_one_backend_are_told_apart(difference, title, tmp_path):
    write(tmp_path / "1", TWO)
    write(tmp_path / "2", [result("a", "fail")], **difference)
    reports = {form: conformance("report", tmp_path, "--format", form).stdout for form in FORMATS}
    assert all(title in report for report in reports.values())
    assert f"  run: {title}\n" in reports["terminal"]
    document = json.loads(reports["json"])
    assert [document["runs"][r["run"]]["title"] == title for r in document["results"]] == [False, False, True]


@pytest.mark.parametrize(
    ("status", "verdict"),
    [("unsupported", "Nothing was shown to be right"), ("known", "apart from 1 with a known bug")],
)
def test_the_verdict_claims_no_more_than_was_shown(status, verdict, tmp_path):
    write(tmp_path / "a", [result("a", status)])
    assert verdict in conformance("report", tmp_path, "--format", "markdown").stdout


@pytest.mark.parametrize("file", ["ours.py", "'my tests/ours.py'"])
def test_released_results_of_own_cases_are_not_held_to_the_installed_references(file, tmp_path):
    write(tmp_path / "a", [result("a", rerun=f"conformance run x --cases {file} -k a")], references="0123")
    (column,) = Report(read_runs([tmp_path]), INSTALLED).columns
    assert (column.run.cases, column.labels) == ("ours.py", [])
