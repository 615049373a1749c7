"""Live models and arrays, from the real frameworks."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

from conformance import snapshot, verify_changed, verify_synced
from conformance.errors import InputError

PUBLISHED = Path(__file__).parents[2].parent / "shared/data/megengine-mnist/mnist_model_with_test_cpu.mge"


def groups(result):
    return {row.tensor: row.group for row in result.rows}


@pytest.fixture
def model(torch):
    nn = torch.nn
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def train(torch, model):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    model(torch.randn(8, 4)).square().sum().backward()
    optimizer.step()


def test_an_adam_step_at_rate_1e_6_counts(torch, model):
    model[1].bias.requires_grad_(False)
    model.register_buffer("table", torch.ones(2))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    before = snapshot(model)
    train(torch, model)
    result = verify_changed(before, model)
    result.assert_ok()
    assert {name: role for name, role in groups(result).items() if role != "trainable"} == {
        "1.bias": "frozen",
        **dict.fromkeys(["table", "0.running_mean", "0.running_var", "0.num_batches_tracked"], "buffer"),
    }


def test_a_forward_pass_alone_does_not(torch, model):
    before = snapshot(model)
    model(torch.randn(8, 4))
    assert verify_changed(before, model).diagnosis == ("no training: only buffers changed",)


def test_a_state_dict_is_not_a_snapshot(torch, model):
    before = model.state_dict()
    train(torch, model)
    assert "same memory" in verify_changed(before, model).summary()


def test_wrapped_modules(torch, model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model[1].bias.requires_grad_(False)
    inner = copy.deepcopy(model)
    inner[1] = checkpoint_wrapper(inner[1])
    wrapped = torch.compile(torch.nn.DataParallel(inner), backend="eager")
    assert verify_synced(wrapped, model).ok
    assert groups(verify_changed(wrapped, wrapped)) == groups(verify_changed(model, model))


def test_tied_weights_saved_once(torch, model, tmp_path):
    from safetensors.torch import save_model

    model[3].weight = model[1].weight
    save_model(model, tmp_path / "w.safetensors")
    assert verify_synced(model, tmp_path / "w.safetensors").ok
    train(torch, model)
    assert verify_changed(tmp_path / "w.safetensors", model).ok
    assert groups(verify_changed(model, model, frozen="1.weight"))["3.weight"] == "frozen"


def test_unusual_tensors(torch):
    dense = torch.eye(3)
    assert verify_synced({"w": dense.to_sparse()}, {"w": dense}).ok
    with pytest.raises(InputError, match="cannot read 'weight': it is on the meta device"):
        snapshot(torch.nn.Linear(2, 2, device="meta"))
    with pytest.raises(InputError, match="cannot read 'weight'"):
        snapshot(torch.nn.LazyLinear(2))


def test_tensors_on_a_gpu(torch, model):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    on_gpu = copy.deepcopy(model).cuda()
    assert verify_synced(model, on_gpu).ok
    wide = torch.randn(700, 500, device="cuda")
    assert verify_synced({"a": wide, "b": wide.T}, {"a": wide.bfloat16(), "b": wide.T.cpu().half()}).ok


@pytest.mark.slow
def test_sharded_modules_on_two_ranks(torch, tmp_path):
    script = Path(__file__).with_name("sharded_rank.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), tmp_path / "store"], env=environment)
        for rank in (0, 1)
    ]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_flax_nnx():
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")

    def build(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(
            nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
        )

    @nnx.jit
    def step(model, optimizer):
        inputs = np.arange(12.0).reshape(4, 3) ** 2
        optimizer.update(model, nnx.grad(lambda model: (model(inputs) ** 2).sum())(model))

    trainer, generator = build(0), build(1)
    before = snapshot(trainer)
    step(trainer, nnx.Optimizer(trainer, optax.adam(1e-6), wrt=nnx.Param))
    result = verify_changed(before, trainer)
    result.assert_ok()
    assert [name for name, role in groups(result).items() if role == "buffer"] == [
        "layers.0.mean",
        "layers.0.var",
    ]
    assert not verify_synced(trainer, generator).ok
    nnx.update(generator, nnx.state(trainer, nnx.Not(nnx.RngState)))
    assert verify_synced(nnx.state(trainer), generator).ok  # their random streams differ, and may


def test_jax_pytrees(normal, tmp_path):
    jax, flax = pytest.importorskip("jax"), pytest.importorskip("flax")

    @flax.struct.dataclass
    class Layer:
        kernel: object
        name: str = flax.struct.field(pytree_node=False)

    kernel = normal(3, 2)
    tree = flax.core.freeze({"layers": [Layer(jax.numpy.asarray(kernel, "bfloat16"), "first")]})
    assert verify_synced({"layers.0.kernel": kernel}, tree).ok
    assert not verify_synced({"layers.0.kernel": -kernel}, tree).ok
    (tmp_path / "w.pkl").write_bytes(pickle.dumps(flax.core.freeze({"a": {"b": tree["layers"][0].kernel}})))
    assert verify_synced({"a.b": kernel}, tmp_path / "w.pkl").ok


def test_array_api_dlpack_and_plain_containers(normal):
    xp = pytest.importorskip("array_api_strict")

    @dataclasses.dataclass
    class OnlyDlpack:
        hidden: np.ndarray

        def __dlpack__(self, **options):
            return self.hidden.__dlpack__(**options)

    arrays = {"0.a": normal(2, 3), "0.b": normal(4)}
    tree = [namedtuple("Pair", "a b")(xp.asarray(arrays["0.a"]), OnlyDlpack(arrays["0.b"])), object()]
    result = verify_synced(arrays, tree)
    assert (result.status, result.notes) == ("pass", ("target: left out as not arrays: 1 (object)",))


@pytest.mark.megengine
def test_megengine(normal, tmp_path):
    import megengine as mge
    from megengine import module as M

    model = M.Sequential(M.BatchNorm1d(4), M.Linear(4, 3))
    optimizer = mge.optimizer.Adam(model.parameters(), lr=1e-6)
    before = snapshot(model)
    mge.save(
        {"epoch": 0, "state_dict": model.state_dict(), "optimizer": optimizer.state_dict()},
        str(tmp_path / "a.mge"),
    )
    mge.save(model.state_dict(keep_var=True), str(tmp_path / "b.pkl"))
    assert verify_synced(model, tmp_path / "b.pkl").ok
    with mge.autodiff.GradManager().attach(model.parameters()) as gradients:
        gradients.backward(((model(mge.Tensor(normal(8, 4))) - 1) ** 2).sum())
    optimizer.step()
    for old in (before, tmp_path / "a.mge", tmp_path / "b.pkl"):
        result = verify_changed(old, model)
        result.assert_ok()
        assert sorted(groups(result).values()) == ["buffer"] * 2 + ["trainable"] * 4


@pytest.mark.skipif(not PUBLISHED.exists(), reason="MegEngine's published record is not beside the checkout")
def test_a_checkpoint_that_megengine_published():
    result = verify_changed(PUBLISHED, PUBLISHED)
    assert groups(result)["net_init.conv0.weight"] == "trainable"
    assert groups(result)["net_updated.bn1.running_var"] == "buffer"
