"""Bugs planted in the real MegEngine, under the unchanged adapter."""

import pytest
from harness import check_here
from patching import Patch, after_init, around, assert_caught, instead

megengine = pytest.importorskip("megengine")
M, optim = megengine.module, megengine.optimizer

pytestmark = pytest.mark.megengine


def raise_rate(optimizer):
    optimizer.param_groups[0]["lr"] *= 1.001


def one_nan(step, optimizer):
    step(optimizer)
    optimizer.param_groups[0]["params"][0][1, 2] = float("nan")


doubled = around(
    megengine.autodiff.GradManager, "backward", lambda backward, self, loss: backward(self, 2 * loss)
)

PATCHES = {
    "step does nothing": Patch(
        instead(optim.AdamW, "step", lambda self: None), "adamw/mlp", "update", "step-does-nothing"
    ),
    "rate 0.1% high": Patch(
        after_init(optim.AdamW, raise_rate), "adamw/mlp", "update", "AdamW.lr is 0.01001 "
    ),
    "gradients doubled under Adam": Patch(doubled, "adam/mlp", "gradient", "backward-twice"),
    "LayerNorm eps": Patch(
        after_init(M.LayerNorm, lambda m: setattr(m, "eps", 1e-6)),
        "layernorm/rows",
        "forward",
        "layernorm-eps-1e-6",
    ),
    "BatchNorm momentum flipped": Patch(
        after_init(M.batchnorm._BatchNorm, lambda m: setattr(m, "momentum", 0.1)),
        "model/convnet",
        "buffers",
        "batchnorm-momentum-flipped",
    ),
    "one NaN": Patch(around(optim.AdamW, "step", one_nan), "adamw/mlp", "update", None),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_planted_bug_fails_at_its_stage_with_its_cause(name, monkeypatch):
    patch = PATCHES[name]
    assert check_here("megengine", patch.case).status == "pass"
    patch.apply(monkeypatch)
    assert_caught(check_here("megengine", patch.case), patch)
