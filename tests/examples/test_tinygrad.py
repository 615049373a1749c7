"""examples/tinygrad: its size, what it finds, and each of its declarations in plain tinygrad."""

import ast
import shutil
from importlib import import_module

import numpy as np
import pytest
from manual import ROOT

from conformance import spec
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.runner.workers.serve import attempt
from conformance.spec.declarations import Declarations
from conformance.spec.inputs import generate

EXAMPLE = ROOT / "examples" / "tinygrad"
ADAPTER = EXAMPLE / "conformance_tinygrad" / "__init__.py"

# The catalogue's cases take tinygrad's interpreter many seconds each.
SMALL = spec.Case(
    name="lamb/small",
    model=(spec.Linear("fc", 2, 2),),
    data=spec.Data((2, 2)),
    loss=spec.MSE(),
    optimizer=spec.LAMB(lr=0.01, weight_decay=0.2),
    steps=1,
)


@pytest.fixture
def tinygrad():
    module = pytest.importorskip("tinygrad")
    with module.Context(DEV="PYTHON", PARALLEL=0):
        yield module


def test_it_has_under_100_lines():
    assert list(ADAPTER.parent.rglob("*.py")) == [ADAPTER]
    assert len(ADAPTER.read_text("utf-8").splitlines()) < 100


def test_it_uses_only_documented_names():
    used = set()
    for node in ast.walk(ast.parse(ADAPTER.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("conformance"):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("spec", "helpers"):
            used.add(f"conformance.{ast.unparse(node).replace('helpers', 'adapters.helpers')}")
    modules = {"conformance.adapter", "conformance.adapters.helpers", "conformance.spec"}
    assert used - {f"{m}.{name}" for m in modules for name in import_module(m).__all__} < modules


def judged(tinygrad, mode, *, fuse):
    """The result with the example's declarations, and without."""
    engine, job = Engine(str(ADAPTER)), Job(SMALL, generate(SMALL), mode)
    with tinygrad.Context(FUSE_OPTIM=int(fuse)):
        record = attempt(engine.adapter, "cpu", job)
    declared = engine.verdict(job, record, None)
    engine.declarations = Declarations()
    return declared, engine.verdict(job, record, None)


def test_it_finds_the_one_trust_ratio(tinygrad):
    declared, undeclared = judged(tinygrad, "fused", fuse=True)
    assert (undeclared.status, undeclared.stage) == ("fail", "update")
    assert [cause.partition(":")[0] for cause in undeclared.diagnosis] == ["lamb-one-trust-ratio"]
    assert declared.status == "known"
    assert "one trust ratio" in declared.summary()


def test_unfused_lamb_passes_but_not_for_the_fused_mode(tinygrad):
    assert judged(tinygrad, "eager", fuse=False)[0].status == "pass"
    assert judged(tinygrad, "fused", fuse=False)[0].status == "inconclusive"


@pytest.mark.parametrize(("fused", "expected"), [(False, [0.9, 90]), (True, [1 - 7.0714, 100 - 7.0714])])
def test_lamb_in_plain_tinygrad(tinygrad, fused, expected):
    """Each should move by a tenth of its own norm. Fused, each moves by a tenth of √((1 + 100²) / 2)."""
    weights = [tinygrad.Tensor([1.0]), tinygrad.Tensor([100.0])]
    optimizer = tinygrad.nn.optim.LAMB(weights, lr=0.1, fused=fused)
    with tinygrad.Context(TRAINING=1):
        (weights[0] + weights[1]).sum().backward()
        optimizer.step()
    assert [w.item() for w in weights] == pytest.approx(expected, rel=1e-5)


def test_muon_in_plain_tinygrad_steps_a_tall_matrix_as_far_as_a_wide_one(tinygrad):
    weights = [tinygrad.Tensor(np.zeros(shape, np.float32)) for shape in ((4, 1), (1, 4))]
    optimizer = tinygrad.nn.optim.Muon(weights, lr=1.0, ns_steps=1)
    with tinygrad.Context(TRAINING=1):
        (weights[0].sum() + weights[1].sum()).backward()
        optimizer.step()
    step = (3.4445 - 4.775 + 2.0315) / 2  # the spec doubles it for the tall one
    assert [w.numpy()[0, 0] for w in weights] == pytest.approx([-step, -step], rel=1e-5)


def test_kinks_in_plain_tinygrad(tinygrad):
    x = tinygrad.Tensor([[[0.0, 0.0]]])
    assert x.max_pool2d((2,)).sum().gradient(x)[0].tolist() == [[[0.5, 0.5]]]
    assert x.leaky_relu().sum().gradient(x)[0].tolist() == [[[1, 1]]]


@pytest.mark.full
def test_a_run_through_the_command(tinygrad, sound_run, monkeypatch):
    monkeypatch.setenv("DEV", "CPU" if shutil.which("clang") else "PYTHON")
    cases = "lamb/mlp or muon/one-iteration or kink/max-pool or kink/leaky-relu"
    results = sound_run(ADAPTER, "--mode", "eager", "--mode", "fused", "-k", cases)
    assert {(result.case, result.mode): result.status for result in results if "kink" not in result.case} == {
        ("lamb/mlp", "eager"): "pass",
        ("lamb/mlp", "fused"): "known",
        ("muon/one-iteration", "eager"): "convention",
        ("muon/one-iteration", "fused"): "unsupported",
    }
    assert {result.status for result in results if result.case.startswith("kink/")} == {"convention"}
