"""A bug in both the oracle and the backend passes every stage but the stored reference."""

import pytest
from harness import check_here

from conformance.oracle import norms, optimizers
from conformance.oracle.ops import sqrt


@pytest.mark.slow
def test_on_pytorch(monkeypatch):
    functional = pytest.importorskip("torch").nn.functional
    layer_norm = functional.layer_norm
    monkeypatch.setattr(functional, "layer_norm", lambda *args: layer_norm(*args[:-1], 100 * args[-1]))
    monkeypatch.setattr(norms.standardize, "original", lambda x, m, v, eps: (x - m) / sqrt(v + 100 * eps))
    result = check_here("torch", "layernorm/rows")
    assert (result.status, result.stage) == ("fail", "reference")
    assert [stage for stage, worst in result.stages.items() if not worst.ok] == ["reference"]
    assert "conformance references check" in result.summary()


def test_on_numpy(monkeypatch):
    monkeypatch.setattr(optimizers.debiased, "original", lambda moment, *_: moment)
    result = check_here("numpy", "adamw/mlp")
    assert (result.status, result.stage) == ("fail", "reference")
