"""A large case runs only as many noisy members as its verdict needs, and gets the verdict of all."""

from dataclasses import replace

import numpy as np
import pytest
from harness import judged, with_step

from conformance.faults import FAULTS
from conformance.faults.fault import planted
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect import ensemble
from conformance.oracle.expect.cache import Cache
from conformance.oracle.step import simulate
from conformance.spec import MSE, SGD, Case, ClipNorm, Data, Linear
from conformance.spec.inputs import generate


@pytest.fixture(scope="module", params=[131, 263], ids=["eight at a time", "one at a time"])
def run(request):
    case = Case(
        name="large",
        model=(Linear("fc", 257, request.param),),
        data=Data((9, 257)),
        loss=MSE(),
        optimizer=SGD(lr=0.1),
        clip=ClipNorm(0.1),
        steps=1,
    )
    inputs = generate(case)
    return case, inputs, simulate(case, inputs, Arithmetic(dtype="float32"))


def of(judgement, stage, tensor):
    return next(c for c in judgement.comparisons if (c.at.stage, c.at.tensor) == (stage, tensor))


def test_a_correct_run_needs_half_of_the_members_at_most(run):
    judgement = judged(*run)
    assert not judgement.failures
    for stage in ("reference", "update"):
        assert 0 < of(judgement, stage, "param/fc.weight").spread.ensemble.members <= 16


def test_the_floors_rise_to_the_spread_that_is_measured_at_once(run, monkeypatch):
    pending = of(judged(*run), "gradient", "grad/fc.weight").spread
    floors = [floor for floor, _ in pending.floors()]
    assert len(floors) > 1
    assert (np.diff([*floors, np.asarray(pending)], axis=0) >= 0).all()
    monkeypatch.setattr(ensemble, "_STAGES", (ensemble.MEMBERS,))
    assert np.array_equal(pending, of(judged(*run), "gradient", "grad/fc.weight").spread)


@pytest.mark.parametrize(("stage", "tensor"), [("gradient", "grad/fc.weight"), ("update", "param/fc.weight")])
def test_the_limit_is_that_of_all_members_where_the_first_ones_overshoot(run, stage, tensor):
    right = of(judged(*run), stage, tensor)
    (first, _), sigma = next(right.spread.floors()), np.asarray(right.spread)
    index = np.argmax(first / (sigma + 1e-300))
    for times, ok in {7.99: True, 8.01: False}.items():
        observed = right.expected.copy()
        observed.flat[index] += times * sigma.flat[index]
        assert replace(of(judged(*run), stage, tensor), observed=observed).ok == ok


def test_a_tensor_is_left_out_of_the_reference_by_the_whole_spread(run):
    weight = of(judged(*run), "reference", "param/fc.weight")
    for shift, left_out in {0.06: [], 0.065: ["param/fc.weight"]}.items():
        judgement = judged(*run)
        stored = {c.at.tensor: c.expected for c in judgement.comparisons if c.at.stage == "reference"}
        moved = {"param/fc.weight": weight.expected + shift * np.asarray(weight.spread)}
        assert judgement.held_to(stored, stored | moved).left_out == left_out


def test_late_members_have_the_faults_of_the_exact_run(run):
    with planted([FAULTS["gradients-doubled"]], run[0]):
        early, late = (of(judged(*run), "gradient", "grad/fc.bias") for _ in range(2))
        sigma = np.asarray(early.spread)
    assert np.array_equal(late.spread, sigma)
    assert not late.ok


def test_a_cache_changes_no_score_however_far_an_earlier_run_got(run, tmp_path, monkeypatch):
    case, inputs, record = run
    cache, computed = Cache(tmp_path), judged(*run).findings
    wrong = with_step(record, 1, result={"loss": 9.0})
    failures = judged(case, inputs, wrong, cache=cache).failures
    assert failures
    assert judged(*run, cache=cache).findings == computed
    monkeypatch.delattr(ensemble, "Noise")
    assert judged(*run, cache=cache).findings == computed
    assert judged(case, inputs, wrong, cache=cache).failures == failures
