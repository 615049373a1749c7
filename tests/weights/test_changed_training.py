"""Real optimizers and layers: what `verify_changed` takes for training, and what it does not."""

import copy
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from conformance import snapshot, verify_changed
from conformance.errors import InputError

torch = pytest.importorskip("torch")
nn = torch.nn

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "momentum": lambda groups, lr: torch.optim.SGD(groups, lr, momentum=0.9),
}


@pytest.fixture(autouse=True)
def seeded(torch):
    pass


def mlp(dtype=torch.float32):
    return nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 3)).to(dtype)


def train(model, optimizer=None, steps=1, scale=1.0):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        inputs = torch.randn(8, 6, dtype=next(model.parameters()).dtype)
        (scale * (model(inputs) - 1).square().mean()).backward()
        optimizer.step()


def with_decay(model, kind, lr):
    groups = [{"params": model[i].parameters(), "weight_decay": decay} for i, decay in [(0, 0.1), (2, 0.3)]]
    options = {"eps": 1e-4} if kind == "adamw" else {}  # fp16 rounds the default to zero
    return OPTIMIZERS[kind](groups, lr, **options)


@pytest.mark.parametrize("steps", [1, 30])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    ("dtype", "lr"), [("float32", 1e-5), ("float32", 0.1), ("bfloat16", 0.03), ("float16", 0.01)]
)
def test_decay_alone_is_no_evidence(dtype, lr, kind, steps):
    for scale, status in [(0.0, "inconclusive"), (1.0, "pass")]:
        model = mlp(getattr(torch, dtype))
        before = snapshot(model)
        train(model, with_decay(model, kind, lr), steps, scale)
        result = verify_changed(before, model)
        assert (result.status, "weight decay" in result.summary()) == (status, not scale)


@pytest.mark.parametrize("lr", [1e-3, 0.1])
def test_decay_shows_in_a_bf16_copy_of_float32_weights(lr):
    model = nn.Linear(6, 2000, bias=False)
    before = copy.deepcopy(model).bfloat16()
    train(model, torch.optim.AdamW(model.parameters(), lr, weight_decay=0.1), scale=0.0)
    assert verify_changed(before, copy.deepcopy(model).bfloat16()).status == "inconclusive"


def test_a_tiny_rate_in_bf16_is_training():
    model = nn.Linear(6, 4000, bias=False).bfloat16()
    before = snapshot(model)
    train(model, torch.optim.AdamW(model.parameters(), 1e-6))
    (row,) = (result := verify_changed(before, model)).rows
    assert result.ok
    assert row.share < 0.01


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_moving_toward_zero_is_not_always_decay(dtype):
    old = (torch.rand(500) + 0.1).to(getattr(torch, dtype))
    assert verify_changed({"w": old}, {"w": old - 0.05}).ok
    one_less = torch.cat([old[:1].nextafter(torch.zeros_like(old[:1])), old[1:]])
    assert verify_changed({"w": old}, {"w": one_less}).ok


def test_adam_at_a_tiny_rate_may_move_every_element_toward_zero():
    before = snapshot(model := nn.Linear(5, 4, bias=False))
    model.weight.square().sum().backward()
    torch.optim.Adam(model.parameters(), 1e-7).step()
    assert verify_changed(before, model).ok


def test_decay_of_a_small_layer_over_many_steps():
    before = snapshot(model := nn.Linear(6, 2, bias=False).half())
    train(model, torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.1), steps=20, scale=0.0)
    assert verify_changed(before, model).status == "inconclusive"


def test_tensors_that_cannot_show_decay_do_not_decide(normal):
    old = {"scalar": np.float32(2), "ones": np.ones(64, np.float32)}
    assert verify_changed(old, {name: value * np.float32(0.9) for name, value in old.items()}).ok
    old["w"] = normal(300_000)
    new = {name: value * np.float32(0.9) for name, value in old.items()}
    assert verify_changed(old, new).status == "inconclusive"
    new["w"][-1] += 0.01  # one row of an embedding
    assert verify_changed(old, new).ok


@pytest.mark.parametrize("digest", [False, True])
def test_a_layer_frozen_after_the_snapshot(digest):
    model = mlp()
    before = snapshot(model, digest=digest)
    model[0].requires_grad_(False)
    train(model)
    result = verify_changed(before, model)
    assert result.status == "fail"
    assert result.diagnosis[-1] == "trainable before, but frozen after: 0.weight, 0.bias"
    assert verify_changed(before, model, frozen="0.*").ok


def test_a_model_frozen_after_its_step_has_trained():
    before = snapshot(model := mlp())
    train(model)
    assert verify_changed(before, model.requires_grad_(False)).ok


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_in, self.v_in = (nn.Parameter(torch.randn(6, 2)) for _ in range(2))
        self.q_out, self.v_out = (nn.Parameter(torch.zeros(2, 5)) for _ in range(2))

    def forward(self, x):
        return x @ self.q_in @ self.q_out + x @ self.v_in @ self.v_out


@pytest.mark.parametrize("digest", [False, True])
def test_a_factor_cannot_move_while_the_other_is_zero(digest):
    before = snapshot(model := Adapted(), digest=digest)
    train(model)
    result = verify_changed(before, model)
    assert result.status == "inconclusive"
    assert "q_in, v_in did not move, but q_out, v_out began at zero" in result.diagnosis[0]


def test_a_still_factor_fails_if_its_own_partner_was_not_zero():
    model = Adapted()
    nn.init.normal_(model.q_out)
    before = snapshot(model)
    train(model, torch.optim.SGD([model.q_out, model.v_in, model.v_out], 0.1))
    result = verify_changed(before, model)
    assert (result.status, result.diagnosis[0]) == ("fail", "did not train: q_in")


def test_a_zero_head_is_no_low_rank_factor():
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Linear(8, 2, bias=False))
    nn.init.zeros_(model[1].weight)
    before = snapshot(model)
    train(model, torch.optim.SGD(model[1].parameters(), 0.1), steps=2)
    assert verify_changed(before, model).status == "fail"


def test_lora_with_peft():
    peft = pytest.importorskip("peft")
    layers = [nn.Embedding(9, 4), nn.Conv1d(5, 6, 3), nn.Linear(2, 3)]
    model = peft.get_peft_model(nn.Sequential(*layers), peft.LoraConfig(r=3, target_modules=["0", "1", "2"]))

    def step(moves=lambda name: True):
        before = snapshot(model)
        model.zero_grad()
        model(torch.randint(9, (8, 5))).square().mean().backward()
        torch.optim.Adam([each for name, each in model.named_parameters() if moves(name)]).step()
        return verify_changed(before, model)

    first = step()
    assert (first.status, "LoRA's first step" in first.summary()) == ("inconclusive", True)
    assert sum(row.state == "no evidence" for row in first.rows) == 3
    assert step().ok
    assert step(lambda name: "lora_A" not in name).status == "fail"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "take", [snapshot, lambda model: snapshot(model, digest=True), lambda model: copy.deepcopy(model)]
)
def test_quantisation_observers(take):
    from torch.ao import quantization

    model = mlp()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    before, plain = take(model), copy.deepcopy(model.state_dict())
    train(model)
    verify_changed(before, model).assert_ok()
    verify_changed(plain, model.state_dict()).assert_ok()
    model[0].weight_fake_quant.scale[0] = torch.nan  # reshaped
    model[0].activation_post_process.activation_post_process.max_val.fill_(torch.inf)  # was -inf
    assert [row.state for row in verify_changed(before, model).rows if not row.ok] == ["non-finite"] * 2


def test_a_buffer_may_appear_but_not_vanish_or_be_nan():
    before = snapshot(model := mlp())
    train(model)
    model.register_buffer("cache", torch.ones(2))
    assert verify_changed(before, model).ok
    assert "missing: cache" in verify_changed(model, before).diagnosis
    model.cache[0] = torch.nan
    assert verify_changed(before, model).diagnosis == ("non-finite: cache",)


def test_nnx_state_that_is_no_param():
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")

    class Net(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(np.arange(2, dtype=np.float32))
            self.positions = np.ones(2, np.float32)
            self.cache = nnx.Cache(np.zeros(0, np.float32))

    before = snapshot(model := Net())
    gradients = nnx.grad(lambda net: (net.scale[...] + net.positions).sum())(model)
    nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param).update(model, gradients)
    model.cache, model.sown = nnx.Cache(np.ones(3, np.float32)), nnx.Intermediate((np.ones(2),))
    assert verify_changed(before, model).ok
    assert verify_changed(before, nnx.state(model)).ok
    assert verify_changed(model, before).ok  # the sown value was popped
    assert verify_changed(model, model).diagnosis == ("no training: no trainable tensor moved",)


def test_keras_on_torch():
    """In a process of its own, as Keras takes its backend once."""
    if importlib.util.find_spec("keras") is None:
        pytest.skip("needs Keras")
    script = Path(__file__).with_name("keras_on_torch.py")
    subprocess.run([sys.executable, script], env=os.environ | {"KERAS_BACKEND": "torch"}, check=True)


def test_select(normal):
    before, after = ({"actor": {"w": normal(3)}, "critic": {"w": np.ones(3)}} for _ in range(2))
    assert not verify_changed(before, after).ok
    assert verify_changed(before, after, select="actor").ok
    with pytest.raises(InputError, match="acter"):
        verify_changed(before, after, select="acter")
