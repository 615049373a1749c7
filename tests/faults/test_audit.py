import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from harness import conformance

from conformance.cases import catalogue, is_small
from conformance.cli import main
from conformance.curation.audit import FaultSummary, auditable
from conformance.curation.fault_matrix import PlantedRun, planted_runs
from conformance.faults import FAULTS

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
    assert outcomes["gradients-doubled"] == (True, "nadam/no-first-moment, gradient")
    # Its clearest case only lacks a slot.
    assert outcomes["nadam-constant-momentum"] == (True, "nadam/mlp, update")
    assert outcomes["stale-replica"] == (None, "needs several ranks")
