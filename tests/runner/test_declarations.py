"""Conventions and known bugs excuse what they name, and nothing else."""

import pytest
from harness import conformance, correct_run, with_step
from manual import blocks

from conformance.errors import InputError
from conformance.faults import FAULTS
from conformance.faults.fault import planted
from conformance.judge.expected import first_step
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.step import simulate
from conformance.runner.engine import Engine
from conformance.runner.execute import Job
from conformance.runner.serve import Crash

CONVENTION = '[[convention]]\nfault = "rmsprop-eps-inside-root"\nsummary = "no switch"\n'
BUG = '[[bug]]\nname = "stuck"\nsummary = "statistics stay"\ntensors = ["buffer/bn.*"]\n'


@pytest.fixture
def verdict(tmp_path):
    def judged(declarations, name, *faults, change=lambda record: record):
        (path := tmp_path / "known bugs.toml").write_text(declarations, "utf-8")
        case, inputs, _ = correct_run(name)
        with planted([FAULTS[fault] for fault in faults], case) as faulty:
            record = change(simulate(faulty, inputs, Arithmetic(dtype="float32")))
        return Engine("numpy", known_bugs=path).verdict(
            Job(case, inputs, "eager"), record, first_step(case, inputs)
        )

    return judged


def test_a_convention_holds_and_lists_what_the_reference_leaves_out(verdict):
    result = verdict(CONVENTION, "rmsprop/eps", "rmsprop-eps-inside-root")
    assert result.status == "convention"
    assert result.conventions[0].startswith("rmsprop-eps-inside-root")
    assert result.left_out == ("param/fc1.bias", "param/fc1.weight", "param/fc2.bias", "param/fc2.weight")
    assert result.stages["reference"].tensor == "loss"


def test_a_run_under_a_convention_is_still_judged_in_full(verdict):
    result = verdict(CONVENTION, "rmsprop/eps", "rmsprop-eps-inside-root", "step-applied-twice")
    assert (result.status, result.stage) == ("fail", "update")
    assert [cause.split(":")[0] for cause in result.diagnosis] == ["step-applied-twice"]


def test_a_convention_that_does_not_touch_the_case_is_a_plain_pass(verdict):
    assert verdict(CONVENTION, "adamw/mlp").status == "pass"


def test_a_convention_that_no_longer_holds_is_stale(verdict):
    result = verdict(CONVENTION, "rmsprop/eps")
    assert (result.status, result.stale) == ("pass", ("convention rmsprop-eps-inside-root",))


def test_a_known_bug_excuses_its_tensors(verdict):
    result = verdict(BUG, "model/convnet", "running-statistics-stuck")
    assert (result.status, result.stage, result.known_bugs) == (
        "known",
        "buffers",
        ("stuck: statistics stay",),
    )


def test_a_known_bug_excuses_no_other_tensor(verdict):
    result = verdict(BUG, "model/convnet", "running-statistics-stuck", "no-bias-correction")
    assert (result.status, result.stage) == ("fail", "update")
    assert result.diagnosis[0].startswith("no-bias-correction")


@pytest.mark.parametrize(("spoils", "status"), [("true", "known"), ("false", "fail")])
def test_later_steps_are_excused_only_on_request(verdict, spoils, status):
    def wrong_later(record):
        return with_step(record, 2, result={"loss": 0.0})

    declarations = f"{BUG}spoils_later_steps = {spoils}"
    assert (
        verdict(declarations, "model/convnet", "running-statistics-stuck", change=wrong_later).status
        == status
    )


@pytest.mark.parametrize(("extra", "stale"), [("", ("bug stuck",)), ("intermittent = true", ())])
def test_a_known_bug_that_does_not_show_is_stale(verdict, extra, stale):
    result = verdict(BUG + extra, "model/convnet")
    assert (result.status, result.stale) == ("pass", stale)


@pytest.mark.parametrize(
    ("scope", "status"),
    [
        ('versions = "numpy>=1"', "known"),
        ('versions = "numpy<1"', "fail"),
        ('versions = "jaxlib>=0"', "fail"),
        ('backend = "torch"', "fail"),
        ('backend = "installed-elsewhere"', "fail"),
        ('modes = ["fused"]', "fail"),
        ('devices = ["cuda"]', "fail"),
        ('cases = ["model/*"]', "known"),
        ('when = ["batchnorm", "lstm|adamw", "!sgd"]', "known"),
        ('when = ["batchnorm.frozen"]', "fail"),
    ],
)
def test_a_declaration_keeps_to_its_scope(verdict, scope, status):
    assert verdict(BUG + scope, "model/convnet", "running-statistics-stuck").status == status


@pytest.mark.parametrize(
    ("message", "status"), [("TypeError: no lr", "known"), ("ValueError: no lr", "error")]
)
def test_a_known_error_has_to_match_its_pattern(verdict, message, status):
    declarations = '[[bug]]\nname = "broken"\nsummary = "raises"\nerror = "^TypeError"'
    assert verdict(declarations, "lamb/mlp", change=lambda _: Crash(message)).status == status


def test_a_file_saved_on_windows_works(verdict):
    declarations = "\ufeff" + BUG.replace("stay", "不动").replace("\n", "\r\n")
    assert verdict(declarations, "model/convnet", "running-statistics-stuck").known_bugs == (
        "stuck: statistics 不动",
    )


@pytest.mark.parametrize(
    ("declarations", "cause"),
    [
        (CONVENTION.replace("root", "rot"), "did you mean 'rmsprop-eps-inside-root'"),
        (BUG.replace("tensors", "tensor"), "did you mean 'tensors'"),
        (BUG + 'when = ["batchnrom"]', "did you mean 'batchnorm'"),
        (BUG + 'backend = "troch"', "did you mean 'torch'"),
        (BUG + 'modes = ["compield"]', "did you mean 'compiled'"),
        (BUG + 'cases = ["adamw/mpl"]', "did you mean 'adamw/mlp'"),
        (BUG + 'versions = "2.13 or later"', "should look like"),
        (BUG + 'versions = "2.13"', "should look like"),
        (BUG + 'error = "("', "no regular expression"),
        ('[[bug]]\nname = "all"\nsummary = "anything"', "must name its `tensors` or its `error`"),
        ("[[bug]\n", "line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(verdict, declarations, cause):
    with pytest.raises(InputError, match=cause):
        verdict(declarations, "adamw/mlp")


def test_strict_exits_1_on_a_known_bug(tmp_path):
    pytest.importorskip("torch")
    run = ("run", "torch", "--mode", "foreach", "-k", "sgd/nesterov", "--out", tmp_path)
    assert conformance(*run).returncode == 0
    assert conformance(*run, "--strict").returncode == 1


def test_the_declarations_in_the_manual_are_accepted(tmp_path):
    (tmp_path / "ours.toml").write_text(blocks("docs/running.md", "toml")[0], "utf-8")
    run = conformance("run", "numpy", "-k", "adamw/mlp", "--known-bugs", "ours.toml", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
