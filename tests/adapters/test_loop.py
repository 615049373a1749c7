"""The loop's features where no shared case takes them, and with mistakes made in the real frameworks."""

import pytest
from components import assert_pass, result_of
from harness import check_here
from msgspec.structs import replace

from conformance import spec
from conformance.adapters import jax as jax_adapter
from conformance.adapters import torch as torch_adapter
from conformance.cases import catalogue
from conformance.cases.nets import MLP, SPARSE
from conformance.cases.optimizers import FRESH

CASES = catalogue()
LBFGS = spec.LBFGS(lr=0.5, history_size=3)
FROM_ZERO = CASES["schedule/zero-then-cosine"].schedule
WIDE = (spec.Linear("fc1", 7, 600), spec.Tanh(), spec.Linear("fc2", 600, 5))

UNUSUAL = [
    MLP.case("converged", optimizer=LBFGS, data=spec.Data((11, 7), scale=1e-8), frozen=("fc1.bias", "fc2.*")),
    MLP.case("unused", optimizer=LBFGS, model=(*MLP.model, spec.Unused(spec.Linear("idle", 3, 6)))),
    MLP.case("bf16", optimizer=LBFGS, precision="bf16", ema=spec.EMA(0.9)),
    MLP.case("no-first-move", optimizer=LBFGS, schedule=FROM_ZERO, start=FRESH),
    MLP.case(
        "rate-in-momentum", optimizer=spec.RMSprop(lr=0.01, momentum=0.9), schedule=FROM_ZERO, start=FRESH
    ),
    MLP.case("sampled", model=WIDE, ema=spec.EMA(0.9), steps=1),
    replace(CASES["mixed/overflow"], name="clipped-overflow", clip=spec.ClipNorm(0.1), ema=spec.EMA(0.9)),
]


@pytest.mark.parametrize("case", UNUSUAL, ids=lambda case: case.name)
@pytest.mark.parametrize("adapter", [torch_adapter, pytest.param(jax_adapter, marks=pytest.mark.full)])
def test_an_unusual_case_holds(adapter, case):
    pytest.importorskip(adapter.ADAPTER.name)
    result = result_of(adapter.ADAPTER, case)
    assert result.status in ("pass", "convention"), result.summary()


def test_lbfgs_takes_sparse_gradients_in_torch():
    pytest.importorskip("torch")
    assert_pass(torch_adapter.ADAPTER, SPARSE.case("sparse", optimizer=LBFGS))


def test_an_average_with_the_decay_the_wrong_way_round_is_named(monkeypatch):
    swa_utils = pytest.importorskip("torch.optim.swa_utils")
    original = swa_utils.get_ema_multi_avg_fn
    monkeypatch.setattr(swa_utils, "get_ema_multi_avg_fn", lambda decay: original(1 - decay))
    result = check_here("torch", "ema/frozen")
    assert (result.status, result.stage) == ("fail", "update")
    assert "ema-decay-swapped" in result.summary()


def test_a_wrong_product_that_lbfgs_keeps_beside_its_history_shows_in_the_next_step(monkeypatch):
    kind = pytest.importorskip("torch").optim.LBFGS
    original = kind.step

    def step(self, closure):
        original(self, closure)
        (state,) = self.state.values()
        state["ro"][-1] *= 1.01

    monkeypatch.setattr(kind, "step", step)
    result = check_here("torch", "lbfgs/full-history")
    assert (result.status, result.stage, result.stages["update"].ok) == ("fail", "update", False)
    assert "step 2" in result.summary()


def test_a_swapped_in_optimizer_takes_an_average_and_phases_but_no_other_kind_beside_it():
    optim = pytest.importorskip("torch").optim
    adamw = torch_adapter.swap(spec.AdamW, optim.AdamW)
    assert_pass(adamw, "ema/fresh-resumed", "ema/overflow", "schedule/zero-then-cosine")
    assert "several kinds" in result_of(adamw, "mixed/adagrad-table").message
    assert result_of(torch_adapter.swap(spec.LBFGS, optim.LBFGS), "lbfgs/fresh").status == "unsupported"


@pytest.mark.full
def test_so_does_one_in_jax():
    adamw = jax_adapter.swap(spec.AdamW, pytest.importorskip("optax").adamw)
    assert_pass(adamw, "ema/accumulated", "ema/overflow", "schedule/zero-then-cosine")
    assert "several kinds" in result_of(adamw, "mixed/adagrad-table").message
