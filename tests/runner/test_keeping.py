"""A smaller or failed run destroys no result that it did not redo, and results name no private path."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import unruly_adapter
from click.testing import CliRunner

from conformance.cli import main
from conformance.report.folders import read_runs
from conformance.report.paths import without_paths
from conformance.runner.engine import Engine

pytestmark = pytest.mark.slow

UNRULY = unruly_adapter.__file__
FORMATS = ("terminal", "html", "markdown", "json", "junit")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNRULY", '{"lion/mlp": "wrong loss"}')


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run(selection, *options, backend=UNRULY):
    return command("run", backend, "-k", selection, *options)


def shown():
    """Each case's status, and whether it is of an earlier run."""
    report = json.loads(command("report", "results", "--format", "json").stdout)
    return sorted((r["case"], r["status"], bool(r["kept_from"])) for r in report["results"])


def edit_run(folder, **fields):
    path = Path("results/unruly-cpu", folder, "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_selection_keeps_the_failure_before_it_until_that_is_redone(monkeypatch):
    assert run("lion/mlp or sgd/mlp").exit_code == 1
    later = run("sgd/mlp or adam/mlp")
    assert (later.exit_code, "Earlier results that this run did not redo are kept" in later.stdout) == (
        0,
        True,
    )
    assert shown() == [("adam/mlp", "pass", False), ("lion/mlp", "fail", True), ("sgd/mlp", "pass", False)]
    for form in FORMATS:
        report = command("report", "results", "--format", form)
        assert (report.exit_code, "OLDER: 1 result kept from the run of 20" in report.stdout) == (1, True)

    monkeypatch.delenv("UNRULY")
    run("lion/mlp")
    assert shown() == [("adam/mlp", "pass", True), ("lion/mlp", "pass", False), ("sgd/mlp", "pass", True)]
    assert command("report", "results").exit_code == 0
    run("lion/mlp or sgd/mlp or adam/mlp")
    assert {path.name for path in Path("results").iterdir()} == {"unruly-cpu"}  # others may share the folder
    assert {path.name for path in Path("results/unruly-cpu").iterdir()} == {
        ".locks",
        "results.jsonl",
        "run.json",
    }


@pytest.mark.parametrize("options", [["--mode", "slow"], ["--seeds", "1"], ["--shard", "1/2"]])
def test_another_mode_seed_or_split_does_not_redo_a_result(options):
    run("lion/mlp")
    run("sgd/mlp or lion/mlp", *options)
    assert ("lion/mlp", "fail", True) in shown()


def test_a_whole_run_keeps_what_shards_had_beyond_it():
    for shard in ("1/2", "2/2"):
        run("sgd/mlp or lion/mlp", "--shard", shard)
    run("sgd/mlp")
    assert shown() == [("lion/mlp", "fail", True), ("sgd/mlp", "pass", False)]


def test_a_small_run_does_not_make_a_released_interrupted_one_whole():
    run("sgd/mlp or adam/mlp")
    edit_run("", planned=462)
    run("sgd/mlp")
    report = command("report", "results")
    assert (report.exit_code, "left 460 undone" in report.stdout) == (3, True)


@pytest.mark.parametrize("label", ["INTERRUPTED", "MISSING SHARDS"])
def test_a_run_is_incomplete_until_all_that_it_planned_is_done(label, monkeypatch):
    def until_ctrl_c(engine, jobs):
        yield next(results(engine, jobs))
        raise KeyboardInterrupt

    results = Engine.results
    with monkeypatch.context() as patch:
        if label == "INTERRUPTED":
            patch.setattr(Engine, "results", until_ctrl_c)
        run("sgd/mlp or adam/mlp", *(["--shard", "1/2"] if "SHARDS" in label else []))
    run("sgd/mlp or adamw/mlp")
    report = command("report", "results")
    assert report.exit_code == 3
    assert re.search(f"{label}: the run of .* left 1 undone", report.stdout)
    run("adam/mlp")
    assert command("report", "results").exit_code == 0
    assert not list(Path("results").rglob("plan.json"))


def test_a_pytest_run_that_stopped_early_is_incomplete_until_the_rest_is_done(monkeypatch):
    options = [f"--conformance-backend={UNRULY}", "--conformance-out=results", "-x"]
    suite = [sys.executable, "-m", "pytest", "--pyargs", "conformance.suite", *options]
    monkeypatch.setenv("UNRULY", '{"sgd/mlp": "wrong loss", "lion/mlp": "wrong loss"}')
    subprocess.run([*suite, "-k", "[sgd/mlp- or [lion/mlp-"], check=False, capture_output=True)
    ((failed, *_),) = shown()
    monkeypatch.delenv("UNRULY")
    run(failed)
    report = command("report", "results")
    assert (report.exit_code, "left 1 undone" in report.stdout) == (3, True)
    run("sgd/mlp or lion/mlp")
    assert command("report", "results").exit_code == 0


def test_a_file_of_cases_does_not_redo_another_of_its_name():
    for team in ("a", "b"):
        Path(team).mkdir()
        Path(team, "cases.py").write_text(
            "from conformance.cases import catalogue\nCASES = [catalogue()['lion/mlp']]"
        )
    for team in ("a", "b", "b"):
        run("lion/mlp", "--cases", f"{team}/cases.py", "--seeds", 1)
    assert shown() == [("lion/mlp", "fail", False), ("lion/mlp", "fail", True)]


@pytest.mark.parametrize(("end", "error"), [("raise", "kernel not found"), ("abort", "died of SIGSEGV")])
@pytest.mark.parametrize(("first", "status"), [("wrong loss", "fail"), ("nothing", "known")])
def test_a_known_crash_does_not_take_the_steps_before_it_along(first, end, error, status, monkeypatch):
    Path("bugs.toml").write_text(f'[[bug]]\nname = "ends"\nsummary = "it ends"\nerror = "{error}"')
    monkeypatch.setenv("UNRULY", json.dumps({"sgd/mlp": f"{first}, then {end}"}))
    run("sgd/mlp", "--known-bugs", "bugs.toml")
    (result,) = read_runs([Path("results")])[0].results
    assert (result.status, result.known_bugs) == (status, ("ends: it ends",))
    assert result.stages["forward"].ok == (status == "known")


def test_a_damaged_run_is_set_aside_and_named():
    run("lion/mlp")
    Path("results/unruly-cpu/run.json").write_text("{")
    assert run("sgd/mlp").exit_code == 0
    assert "lion/mlp" in Path("results/unruly-cpu/earlier-1/results.jsonl").read_text()
    assert "earlier-1" in command("report", "results").stderr


def test_results_without_their_run_are_not_passed_over():
    run("lion/mlp")
    run("sgd/mlp", backend="numpy")
    Path("results/unruly-cpu/run.json").unlink()
    report = command("report", "results")
    assert (report.exit_code, "no run.json beside it" in report.stderr) == (2, True)


@pytest.mark.parametrize("difference", ["other code or declarations", "a start that is a day or more away"])
def test_shards_of_other_code_or_times_are_no_whole_run(difference):
    adapter = shutil.copy(UNRULY, Path("mine.py").absolute())
    run("sgd/mlp or adam/mlp", "--shard", "2/2", backend=adapter)
    if "code" in difference:
        adapter.write_text(adapter.read_text() + "# changed\n")
    else:
        edit_run("shard-2-of-2", started="2020-01-01T00:00:00+00:00")
    run("sgd/mlp or adam/mlp", "--shard", "1/2", backend=adapter)
    report = command("report", "results")
    assert (report.exit_code, f"shard 2 has {difference}" in report.stdout) == (3, True)


def test_a_diff_counts_only_what_was_run_again():
    run("sgd/mlp or adam/mlp")
    shutil.copytree("results", "old")
    assert command("diff", "old", "results").exit_code == 3
    run("sgd/mlp")
    diff = command("diff", "old", "results")
    assert (diff.exit_code, "1 not run again, 1 same" in diff.stdout) == (3, True)
    run("adam/mlp")
    assert command("diff", "old", "results").exit_code == 0
    edit_run("earlier-2", versions={"numpy": "0.1"})  # so its pass says nothing of today's
    assert command("diff", "old", "results").exit_code == 3


def test_a_diff_sees_a_second_fault_in_a_failing_case(monkeypatch):
    Path("ours.py").write_text(
        Path(UNRULY).read_text().replace("result.loss + 1", "result.loss + 1, grads={}")
    )
    run("lion/mlp", "--out", "old")
    run("lion/mlp", "--out", "again")
    run("lion/mlp", "--out", "new", backend=Path("ours.py").absolute())
    assert [command("diff", "old", new).exit_code for new in ("again", "new")] == [0, 1]


@pytest.mark.parametrize("trick", ["raise", "abort"])
def test_no_report_holds_a_path_and_the_rerun_still_works(trick, tmp_path, monkeypatch):
    (home := tmp_path / "Jane O'Neil").mkdir()
    (home / "bugs.toml").touch()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("UNRULY", json.dumps({"sgd/mlp": trick}))
    run("sgd/mlp", "--known-bugs", home / "bugs.toml", backend=shutil.copy(UNRULY, home))
    texts = [command("report", "results", "--format", form).stdout for form in FORMATS]
    for text in [*texts, Path("results/unruly-cpu/results.jsonl").read_text()]:
        assert "unruly_adapter.py" in text
        assert not [
            place
            for place in ("Neil", str(tmp_path), sys.prefix, str(Path(UNRULY).parents[2]))
            if place in text
        ]
    (result,) = read_runs([Path("results")])[0].results
    assert "1 error" in command(*shlex.split(result.rerun)[1:]).stdout


@pytest.mark.parametrize("folder", ["/home/jo/", "/srv/jo O'Neil/", "C:\\Users\\jo\\"])
def test_no_report_holds_a_path_from_the_rerun_of_a_released_result(folder):
    run("lion/mlp")
    lines = Path("results/unruly-cpu/results.jsonl")
    typed = shlex.join(["conformance", "run", f"{folder}mine.py", "-k", "lion/mlp"])
    lines.write_text(json.dumps(json.loads(lines.read_text()) | {"rerun": typed}) + "\n")
    for form in FORMATS:
        assert "conformance run mine.py -k lion/mlp" in command("report", "results", "--format", form).stdout


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (
            'File "/Users/Jo Ann/env/site-packages/torch/nn/conv.py", line 3',
            'File "…/torch/nn/conv.py", line 3',
        ),
        (r'File "C:\Users\jo\work\mine.py", line 3', 'File "…/mine.py", line 3'),
        ("No such file: '/home/jo/secret project/x.npy'", "No such file: '…/x.npy'"),
        ("at /home/jo/src/ops.cpp:12: (/opt/jo/lib.so)", "at …/ops.cpp:12: (…/lib.so)"),
        (
            "g++ -I/home/jo/inc -L/srv/jo/lib file:///srv/jo/c.py //srv/jo/h.py",
            "g++ -I…/inc -L…/lib file://…/c.py …/h.py",
        ),
        ("in /home/jo/ or /Users/jo", "in … or …"),
        ("see https://example.org/a/b, grad/fc1.weight, 1/2 and a / b", None),
    ],
)
def test_paths_are_cut_to_their_file(text, kept):
    assert without_paths(text) == (kept or text)
