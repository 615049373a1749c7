"""The bug channel-sums-race strikes too seldom for a test to wait for it, so here its garbage is planted."""

import numpy as np
import pytest
from harness import check_here

megengine = pytest.importorskip("megengine")

pytestmark = pytest.mark.megengine

WITHIN_REACH = [
    ("batchnorm/frozen", "bn.weight"),
    ("batchnorm/frozen", "bn.bias"),
    ("residual/projected", "skip.bias"),
    ("residual/projected", "conv.bias"),
]


@pytest.fixture
def spoil(monkeypatch):
    from conformance.adapters.megengine.trainer import MegEngineTrainer

    def plant(name, value):
        def after_backward(trainer, _):
            grad = trainer.trainable[name].grad
            grad[...] = np.full(grad.shape, value, "float32")

        monkeypatch.setattr(MegEngineTrainer, "_inject", after_backward)

    return plant


@pytest.mark.parametrize("garbage", [0.0, -1.3e5, 3e38, np.inf, np.nan])
@pytest.mark.parametrize(("case", "name"), WITHIN_REACH)
def test_any_garbage_that_it_can_leave_is_known(spoil, case, name, garbage):
    spoil(name, garbage)
    result = check_here("megengine", case)
    assert result.status == "known", (result.message, result.failures[:1])
    assert [bug.partition(":")[0] for bug in result.known_bugs] == ["channel-sums-race"]


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("batchnorm/frozen", "conv.weight"),
        ("batchnorm/frozen", "conv.bias"),  # its sum is the last
        ("batchnorm/images", "bn.bias"),
        ("residual/projected", "skip.weight"),
    ],
)
def test_garbage_beyond_its_reach_fails(spoil, case, name):
    spoil(name, -1.3e5)
    result = check_here("megengine", case)
    assert (result.status, result.stage) == ("fail", "gradient")


@pytest.mark.parametrize(("case", "name"), WITHIN_REACH)
def test_under_the_remedy_nothing_is_excused(spoil, case, name):
    assert check_here("megengine", case, "remedied").status == "pass"
    assert megengine.config.async_level == 2
    spoil(name, -1.3e5)
    assert check_here("megengine", case, "remedied").status == "fail"
