import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from harness import conformance

from conformance.cases import catalogue, is_small
from conformance.cli import main
from conformance.curation.audit import FaultSummary, auditable
from conformance.curation.fault_matrix import PlantedRun, is_named, planted_runs, symptoms_of
from conformance.diagnosis.case import causes_of
from conformance.diagnosis.search import named
from conformance.faults import FAULTS
from conformance.spec import MSE, SGD, BatchNorm, Case, Data, Linear

pytestmark = pytest.mark.slow


def test_every_fault_is_caught_by_some_case():
    """The audit's conclusion without its whole matrix: a fault is dropped once a case has caught it.

    Each line of caught_by.txt names a case and the faults to try on it first. That only saves time:
    a fault that is still left is then tried on every case.
    """
    survivors = dict(FAULTS)
    assert len(survivors) >= 80
    cases = {case.name: case for case in auditable(list(filter(is_small, catalogue().values())))}
    hints = map(str.split, Path(__file__).with_name("caught_by.txt").read_text("utf-8").splitlines())
    for name, *faults in [*hints, *((name, *FAULTS) for name in cases)]:
        for trial in planted_runs(cases[name], [survivors[fault] for fault in faults if fault in survivors]):
            assert trial.fault or not trial.stage, f"the correct run of {name} fails"
            if trial.stage:
                del survivors[trial.fault]
    assert not list(survivors)


def test_the_audit_compares_with_fixed_tolerances_and_fails_on_a_survivor():
    audit = conformance("audit", "-k", "adamw/mlp")
    rows = {line.split()[0]: line.split()[1:] for line in audit.stdout.splitlines() if line}
    assert (rows["adamw-decay-1e-4"][0], rows["adamw-decay-1e-4"][2:]) == (
        "1/1",
        ["update", "1", "1", "adamw/mlp"],
    )
    assert rows["adam-eps-1e-7"][:2] == ["0/1", "SURVIVED"]  # this case has no gradient near eps
    assert "weakest margin: " in audit.stdout
    caught = sum(row[0] == "1/1" for row in rows.values())
    assert (
        f"diagnosis: names {caught - 2} of {caught + audit.stdout.count('SURVIVED')} faults" in audit.stdout
    )
    # A fault that only rounds more is tried for the forward pass alone.
    assert "caught but not named: sums-stall-in-bf16, sums-stall-in-fp16\n" in audit.stdout
    assert audit.returncode == 1


def test_a_backend_on_which_no_fault_could_be_tried_is_no_success(monkeypatch):
    caught = PlantedRun("stale-replica", "sgd/mlp", 2, 99.0, "update", ())  # which takes several ranks
    row = FaultSummary(caught.fault, 1, [caught], {})
    monkeypatch.setattr("conformance.cli.audit.matrix", lambda *_: ([], [row]))
    for backend, status in {(): 0, ("numpy",): 3}.items():
        assert CliRunner().invoke(main, ["audit", *backend, "-k", "sgd/mlp", "--json"]).exit_code == status


def test_the_audit_confirms_both_kinds_of_fault_on_a_backend():
    pytest.importorskip("torch")
    cases = "sgd/nesterov or nadam/no-first-moment or nadam/mlp"
    audit = json.loads(conformance("audit", "torch", "-k", cases, "--json").stdout)
    outcomes = {each["fault"]: (each["caught"], each["detail"]) for each in audit["confirmations"]}
    assert outcomes["nesterov-ignored"] == (True, "sgd/nesterov, update")
    # It is as clear in each of the cases.
    assert outcomes["gradients-doubled"] in [(True, f"{case}, gradient") for case in cases.split(" or ")]
    # Its clearest case only lacks a slot.
    assert outcomes["nadam-constant-momentum"] == (True, "nadam/mlp, update")
    assert outcomes["stale-replica"] == (None, "needs several ranks")


OURS = """
from conformance.spec import *

net = dict(model=(Linear("fc", 7, 5),), data=Data((1, 7)), loss=MSE(), optimizer=AdamW(lr=0.01), steps=1)
CASES = [Case(name="ours/one", **net), Case(name="ours/half", precision="bf16-autocast", **net)]
"""


def test_a_users_cases_are_told_what_they_catch_and_cannot_show(tmp_path):
    (file := tmp_path / "ours.py").write_text(OURS, "utf-8")
    audit = conformance("audit", "numpy", "--cases", file)
    _, _, faint, unmet, left_out, confirmed, _ = audit.stdout.split("\n\n")
    assert "adam-eps-1e-7" in faint
    assert "nesterov-ignored" in unmet
    assert "stale-replica" in unmet  # one row is too few for two ranks
    assert left_out.endswith("numpy cannot run them (1):\n  ours/half")
    assert re.search("betas-swapped +caught: ours/one, update", confirmed)
    assert "planting faults in ours/one" in audit.stderr
    assert audit.returncode == 0


@pytest.mark.parametrize(("correct_fails_at", "status"), [(None, 3), ("forward", 1)])
def test_a_users_cases_that_catch_nothing_or_fail_are_no_success(
    tmp_path, monkeypatch, correct_fails_at, status
):
    (file := tmp_path / "ours.py").write_text(OURS, "utf-8")
    correct = PlantedRun("", "ours/one", 1, 1.0, correct_fails_at, ())
    found = [correct], [FaultSummary("betas-swapped", 1, [], {})]
    monkeypatch.setattr("conformance.cli.audit.matrix", lambda *_: found)
    audit = CliRunner().invoke(main, ["audit", "--cases", str(file), "--json"])
    assert (audit.exit_code, json.loads(audit.stdout)["left_out_cases"]) == (status, ["ours/half"])


def test_a_batch_is_not_split_so_that_a_rank_has_no_variance():
    model = Linear("fc", 7, 5), BatchNorm("bn", 5)
    for rows, stages in {3: [], 16: [None, "update"]}.items():
        case = Case(
            name="ours", model=model, data=Data((rows, 7)), loss=MSE(), optimizer=SGD(lr=0.1), steps=1
        )
        assert [run.stage for run in planted_runs(case, [FAULTS["stale-replica"]])] == stages


def test_a_fault_that_the_diagnosis_cannot_see_is_not_counted_as_named():
    case = catalogue()["adamw/mlp"]
    assert [is_named(case, fault) for fault in ("betas-swapped", "adam-eps-1e-7")] == [True, False]


@pytest.mark.full
def test_the_whole_diagnosis_names_nine_faults_in_ten_and_the_audit_counts_those():
    hints = map(str.split, Path(__file__).with_name("caught_by.txt").read_text("utf-8").splitlines())
    trials = [(catalogue()[name], fault) for name, *faults in hints for fault in faults]
    found = [
        any(named(fault) in cause for cause in causes_of(symptoms_of(case, FAULTS[fault])))
        for case, fault in trials
    ]
    assert found == [is_named(*trial) for trial in trials]
    assert sum(found) >= 0.9 * len(found)


@pytest.mark.full
def test_a_fault_that_a_convention_already_holds_is_not_tried():
    pytest.importorskip("torch")
    audit = json.loads(conformance("audit", "torch", "-k", "resize/nearest-boundary", "--json").stdout)
    outcomes = {each["fault"]: each["caught"] for each in audit["confirmations"]}
    assert (outcomes["nearest-gradient-in-float32"], outcomes["nearest-gradient-misplaced"]) == (None, True)
