"""Cases from a user's own file."""

import json

import pytest
from harness import conformance
from manual import blocks

from conformance.errors import InputError
from conformance.runner.case_files import load_cases

(EXAMPLE,) = blocks("docs/cases.md", "python")


@pytest.mark.slow
def test_the_example_gets_its_references_and_runs(tmp_path):
    pytest.importorskip("torch")
    (file := tmp_path / "our cases.py").write_text(EXAMPLE, "utf-8")
    run = ("run", "numpy", "--cases", file.name)
    update = "conformance references update --cases 'our cases.py'"
    assert update in conformance(*run, cwd=tmp_path).stderr

    written = conformance("references", "update", "--cases", file.name, cwd=tmp_path)
    assert "ours/head: new" in written.stdout, written.stdout + written.stderr
    for phase in ("torch runs", "leaving out the step of", "storing"):
        assert f", {phase} ours/head, after " in written.stderr
    assert conformance("references", "check", "--cases", file).returncode == 0
    assert conformance(*run, cwd=tmp_path).returncode == 0
    conformance("run", "numpy", "-k", "sgd/mlp", "--out", "shared", cwd=tmp_path)
    report = json.loads(conformance("report", tmp_path, "--format", "json").stdout)
    assert [run["labels"] for run in report["runs"]] == [[], []]
    result, _ = report["results"]
    assert (result["status"], result["witnesses"][0]) == ("pass", "torch")
    assert "--cases 'our cases.py'" in result["rerun"]

    file.write_text(EXAMPLE.replace("3e-4", "4e-4"), "utf-8")
    assert (
        f"outdated: the case changed; restore it, or run `{update}" in conformance(*run, cwd=tmp_path).stdout
    )


def test_they_can_be_listed(tmp_path):
    (file := tmp_path / "ours.py").write_text(EXAMPLE, "utf-8")
    (listed,) = json.loads(conformance("list", "cases", "--cases", file, "--json").stdout)
    assert (listed["name"], listed["spec"]["optimizer"]["lr"]) == ("ours/head", 3e-4)
    refused = conformance("list", "faults", "--cases", file)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "`list cases`" in refused.stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("CASES =", "cases =", "must define CASES"),
        ("\n]", "\n] * 2", "2 cases are named ours/head"),
        ("ours/head", "Our head", "-k could not select"),
        ("3e-4", "-1.0", "AdamW: lr=-1.0"),
        ("name=", "seed=4, name=", "sets a seed"),
        ("CASES =", "CASES = =", "SyntaxError"),
        ("CASES =", "raise SystemExit(0)\nCASES =", "SystemExit"),
    ],
)
def test_a_bad_file_names_its_mistake(tmp_path, old, new, cause):
    (tmp_path / "ours.py").write_text(EXAMPLE.replace(old, new), "utf-8")
    with pytest.raises(InputError, match=cause):
        load_cases(tmp_path / "ours.py")
