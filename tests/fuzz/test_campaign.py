"""Campaigns on a backend with planted flaws. They end after a number of results, so that no clock matters."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import conformance

from conformance.curation.fuzz.campaign import Campaign
from conformance.curation.fuzz.findings import Finding
from conformance.curation.fuzz.inquiry import Inquiry
from conformance.runner.case_files import load_cases
from conformance.runner.engine import Engine

FLAWED = str(Path(__file__).parents[1] / "support/flawed_adapter.py")


class Enough(Exception):
    pass


def campaign(folder, until, backend=FLAWED, modes=("eager",), seed=1, **options):
    results = []

    def keep(result):
        results.append(result)
        assert len(results) < 300
        if until(results) and not until(results[:-1]):
            raise Enough

    with Engine(backend, **options) as engine:
        it = Campaign(engine, modes, seed, 3600, Inquiry(engine, folder), keep)
        with pytest.raises(Enough):
            it.run()
    return it, results


def test_two_causes_with_one_symptom_are_told_apart_and_shrunk(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWS", "tail huber")
    monkeypatch.chdir(tmp_path)
    it, results = campaign(tmp_path, lambda results: len(results) >= 48)
    by_loss = {type(x.smallest.case.loss).__name__: x for x in it.inquiry.findings}
    assert len(it.inquiry.findings) == 2
    assert [len(x.drawn) > 1 for x in by_loss.values()] == [True, True]
    assert len({x.diagnosis for x in results if x.status == "fail"}) == 2
    for loss, outputs in (("MSE", 3), ("Huber", 1)):
        (case,) = load_cases(by_loss[loss].folder / "case.py").cases.values()
        assert (case.data.shape, [layer.outputs for layer in case.model]) == ((1, 1), [outputs])
    for result in (by_loss["MSE"].result, next(x for x in results if "drawn.py" in x.rerun)):
        again = conformance(*shlex.split(result.rerun)[1:], cwd=tmp_path)
        assert (again.returncode, "stage gradient" in again.stdout) == (1, True), again


def test_two_causes_that_differ_only_in_shape_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWS", "wide images")
    it, _ = campaign(tmp_path, lambda results: len(results) >= 48)
    assert {x.smallest.case.data.shape for x in it.inquiry.findings} == {(1, 17), (1, 1, 1, 1)}


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [("abort", "died of SIGABRT"), pytest.param("hang", "timed out", marks=pytest.mark.full)],
)
@pytest.mark.slow
def test_a_crash_is_a_finding_and_the_campaign_goes_on(tmp_path, monkeypatch, flaw, cause):
    def goes_on(results):
        return "error pass" in " ".join(x.status for x in results)

    monkeypatch.setenv("FLAWS", flaw)
    it, _ = campaign(tmp_path, goes_on, timeout=2 if flaw == "hang" else 300)
    (finding,) = it.inquiry.findings
    assert cause in finding.cause
    assert finding.takes == {"clipvalue"}


def test_a_fault_in_the_oracle_is_a_finding_and_the_campaign_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWS", "")
    monkeypatch.setattr("conformance.oracle.update.clip_by_value", lambda *_: 1 / 0)
    monkeypatch.setattr("conformance.curation.fuzz.inquiry.shrink", lambda *_: ())
    it, _ = campaign(tmp_path, lambda results: "error pass" in " ".join(x.status for x in results))
    assert "could not be judged: ZeroDivisionError" in it.inquiry.findings[0].cause


def test_a_declared_bug_is_set_aside(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWS", "abort")
    (tmp_path / "bugs.toml").write_text("[[bug]]\nname = 'it'\nsummary = 'it aborts'\nerror = 'SIGABRT'\n")
    it, _ = campaign(tmp_path, lambda xs: any(x.known_bugs for x in xs), known_bugs=tmp_path / "bugs.toml")
    assert not it.inquiry.findings


def test_a_failure_is_kept_if_the_campaign_is_stopped_while_it_shrinks(tmp_path, monkeypatch):
    def stopped(*_):
        raise Enough

    monkeypatch.setenv("FLAWS", "huber")
    monkeypatch.setattr("conformance.curation.fuzz.inquiry.shrink", stopped)
    it, results = campaign(tmp_path, lambda _: False)
    finding, *_ = it.inquiry.findings
    assert list(load_cases(finding.folder / "case.py").cases) == [finding.result.case]
    assert finding.result.case in [x.case for x in results if x.status == "fail"]


def test_a_stop_completes_the_open_finding_though_an_earlier_one_fits_its_draw(tmp_path, monkeypatch):
    def stopped_in_the_second_script(*arguments):
        folder = arguments[-1]
        folder.mkdir()
        (folder / "script.py").touch()
        if len(list(tmp_path.glob("*/script.py"))) == 2:
            monkeypatch.setattr(Finding, "fits", lambda *_: True)
            raise Enough
        return "a script"

    monkeypatch.setenv("FLAWS", "tail huber")
    monkeypatch.setattr("conformance.curation.fuzz.inquiry.reproduce", stopped_in_the_second_script)
    it, _ = campaign(tmp_path, lambda _: False)
    _, second = it.inquiry.findings
    assert list(load_cases(second.folder / "case.py").cases) == [second.result.case]
    assert second.remarks == ["script.py was not tried: the campaign was stopped"]


def test_the_report_reads_each_campaign_even_of_a_repeated_seed(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWS", "")
    for seed in (1, 2, 2):
        ran = conformance("fuzz", FLAWED, "--minutes", 1e-6, "--seed", seed, cwd=tmp_path)
        assert (ran.returncode, f"seed {seed}: " in ran.stdout) == (0, True), ran
    report = conformance("report", "fuzzed", "--format", "json", cwd=tmp_path)
    assert (report.returncode, len(json.loads(report.stdout)["runs"])) == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.full)])
def test_a_campaign_shows_progress_and_sums_up_when_it_is_stopped(tmp_path, monkeypatch, ending):
    monkeypatch.setenv("FLAWS", "huber")
    quick = "from conformance.cli import main, output; output._REPEAT_SECONDS = 0.1; main()"
    command = [sys.executable, "-c", quick, "fuzz", FLAWED, "--seed", "1"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        next(line for line in run.stderr if "1 finding" in line)
        run.send_signal(ending)
        said, _ = run.communicate()
    assert (run.returncode, "wrong at stage gradient" in said) == (130, True)
    assert list(tmp_path.glob("fuzzed/seed-1/flawed-cpu/findings/*/case.py"))
    report = conformance("report", "fuzzed", cwd=tmp_path)
    assert (report.returncode, "INTERRUPTED" in report.stdout, "INTERRUPTED" in said) == (1, True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["numpy", "--mode", "eagre"], "eager"),
        (["numpy", "--minutes", "0"], "--minutes"),
        (["numpy", "--minutes", "nan"], "--minutes"),
        (["numpy", "--seed", "-1"], "--seed"),
        (["nmupy"], "numpy"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, arguments, message):
    ran = conformance("fuzz", *arguments, cwd=tmp_path)
    assert (ran.returncode, message in ran.stderr, list(tmp_path.iterdir())) == (2, True, [])
