"""Phases, mixed optimizers, the average of the weights and L-BFGS: what they refuse, need and compute."""

import numpy as np
import pytest

from conformance import spec
from conformance.cases import catalogue
from conformance.cases.nets import MLP
from conformance.diagnosis.what_if import WhatIf
from conformance.errors import InputError
from conformance.faults import FAULTS
from conformance.faults.fault import planted
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.loop import scheduled
from conformance.oracle.step import simulate
from conformance.oracle.tensor import constant
from conformance.spec.base import possible_features
from conformance.spec.inputs import generate
from conformance.spec.needs import CHAINS, unmet

TWO = (spec.Warmup(2, 0.0), spec.Cosine(4))
LBFGS = spec.LBFGS(lr=1.0)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: spec.Phases(TWO, ()), "need one milestone fewer, not 0"),
        (lambda: spec.Phases(TWO[:1], ()), "length >= 2"),
        (lambda: spec.Phases((*TWO, spec.Cosine(3)), (4, 4)), "do not rise"),
        (lambda: spec.EMA(1.5), "decay=1.5"),
        (lambda: MLP.case("c", groups=(spec.Group("fc1.*", LBFGS),)), "can have no groups"),
        (lambda: MLP.case("c", optimizer=spec.LBFGS(lr=1.0, history_size=101)), "over the limit of 100"),
        (lambda: MLP.case("c", groups=(spec.Group("fc1.*", spec.Muon(lr=0.1)),)), "fc1.bias is none"),
        (lambda: MLP.case("c", groups=(spec.Group("fc2.*", spec.SparseAdam(lr=0.1)),)), "sparse embeddings"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_cause(build, cause):
    with pytest.raises(InputError, match=cause):
        build()


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("schedule/long-from-zero", ("warmup.from_zero",)),
        ("schedule/zero-then-cosine", ("phases", "warmup.from_zero")),
        ("mixed/adagrad-table", ("case.mixed_optimizers",)),
        ("ema/frozen", ("ema",)),
        ("lbfgs/resumed", ("lbfgs", "lbfgs.history_size")),
        ("bags/sum-rowwise-adagrad", ()),
        ("params/groups-scheduled-adamw", ()),
    ],
)
def test_an_adapter_that_declares_nothing_is_given_none_of_them(name, labels):
    assert unmet(catalogue()[name], CHAINS) == labels
    assert possible_features() >= set(labels), "or no adapter could declare them"


def test_each_phase_counts_its_own_steps():
    rates = [scheduled(spec.Phases(TWO, (2,)), constant(2.0, Arithmetic()), done) for done in range(7)]
    assert [rate.numpy() for rate in rates] == pytest.approx([0, 1, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5, 0])


@pytest.mark.parametrize("name", ["lbfgs/resumed", "lbfgs/full-history"])
def test_the_two_loops_give_the_step_of_the_bfgs_matrix(name):
    case = catalogue()[name]
    (trace,) = simulate(case, generate(case), Arithmetic())
    slots = trace.steps[0].state.slots
    moves, changes, (gradient,), (move,) = (
        np.hstack([held[slot].reshape(-1, held["prev_grad"].size) for held in slots.values()])
        for slot in ("moves", "grad_changes", "prev_grad", "prev_move")
    )
    identity = np.eye(gradient.size)
    inverse = identity * (moves[-1] @ changes[-1]) / (changes[-1] @ changes[-1])
    for s, y in zip(moves, changes, strict=True):
        left = identity - np.outer(s, y) / (s @ y)
        inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ y)
    np.testing.assert_allclose(move, -case.optimizer.lr * inverse @ gradient, atol=1e-13)


@pytest.mark.parametrize("kind", [kind for kind in spec.Optimizer.__args__ if kind is not spec.LBFGS])
@np.errstate(all="ignore")
def test_every_fault_can_be_tried_beside_another_kind_of_optimizer(kind):
    """The diagnosis plants them all, and one that is about a kind meets the settings of the other."""
    switches = {"weight_decay": 0.1, "momentum": 0.5, "nesterov": True, "maximize": True, "amsgrad": True}
    optimizer = kind(lr=0.1, **{name: x for name, x in switches.items() if name in kind.__struct_fields__})
    model = (spec.Embedding("table", 5, 3, sparse=True), spec.Linear("fc", 3, 2, bias=False))
    fields = {"optimizer": spec.Rprop(lr=0.1), "groups": (spec.Group("table.*", optimizer),), "steps": 1}
    case = MLP.case("c", model=model, data=spec.Data((2,)), **fields)
    inputs = generate(case)
    suspects = WhatIf(case, inputs, simulate(case, inputs, Arithmetic())).touching(FAULTS.values())
    assert suspects
    for fault in suspects:
        with planted([fault], case) as changed:
            (trace,) = simulate(changed, inputs, Arithmetic())
        assert "step" not in trace.steps[0].state.slots.get("fc.weight", {}), fault.name
