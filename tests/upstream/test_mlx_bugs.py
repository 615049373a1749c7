"""Each bug that the MLX adapter declares, in plain MLX. Every test asserts the right value."""

import math
from importlib.metadata import version

import pytest
from packaging.version import Version

mx = pytest.importorskip("mlx.core")
nn = pytest.importorskip("mlx.nn")
optimizers = pytest.importorskip("mlx.optimizers")


def bug(name, fixed=None):
    present = not fixed or Version(version("mlx")) < Version(fixed)
    return pytest.mark.xfail(present, reason=name, raises=AssertionError, strict=True)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


def wide(values):
    return mx.array(values, mx.float64)


def in_float64(value):
    return pytest.approx(value, rel=1e-14, abs=0)


@bug("sgd-decay-overwrites-gradient", fixed="0.32.3")
def test_sgd_leaves_its_gradients_alone():
    grads = {"w": mx.ones(1)}
    optimizers.SGD(0.1, weight_decay=0.5).apply_gradients(grads, {"w": mx.ones(1)})
    assert grads["w"].item() == 1


@bug("float64-bias-correction")
def test_adams_first_step_is_its_rate():
    adam = optimizers.Adam(wide(0.125), betas=[0.5, 1 - 2**-25 - 2**-10], eps=0, bias_correction=True)
    assert adam.apply_gradients({"w": wide([1.0])}, {"w": wide([1.0])})["w"].item() == in_float64(0.875)


@bug("float64-convolution")
def test_a_convolution_keeps_float64():
    assert mx.conv1d(wide([[[1.0]]]), wide([[[1 + 2**-40]]])).item() == 1 + 2**-40


@bug("float64-layer-norm")
@pytest.mark.parametrize(
    "layer",
    [nn.LayerNorm(2, 1.0), nn.RMSNorm(2, 1.0), nn.GroupNorm(1, 2, 1.0, pytorch_compatible=True)],
    ids=lambda layer: type(layer).__name__,
)
def test_normalisation_keeps_float64(layer):
    layer.set_dtype(mx.float64)
    assert layer(wide([[-1.0, 1.0]]))[0, 1].item() == in_float64(math.sqrt(0.5))


@bug("float64-exponential", fixed="0.32.5")
@pytest.mark.parametrize("name", ["exp", "erf"])
def test_elementary_functions_keep_float64(name):
    assert getattr(mx, name)(wide(1.0)).item() == in_float64(getattr(math, name)(1.0))


@bug("float64-scalars", fixed="0.32.1")
def test_a_python_number_keeps_float64():
    assert (wide(1.0) * 0.1).item() == 0.1


@bug("float64-rate")
def test_a_python_rate_keeps_float64():
    assert optimizers.SGD(0.1).apply_gradients({"w": wide(1.0)}, {"w": wide(0.0)})["w"].item() == -0.1


@bug("float64-adafactor-decay")
def test_adafactors_second_moment_keeps_float64():
    adafactor = optimizers.Adafactor()
    for gradient in (0.0, 1.0):
        adafactor.apply_gradients({"w": wide([gradient])}, {"w": wide([1.0])})
    assert adafactor.state["w"]["exp_avg_sq"].item() == in_float64(2**-0.8)


@bug("float64-muon")
def test_addmm_keeps_its_factor_in_float64():
    one = wide([[1.0]])
    assert mx.addmm(wide([[0.0]]), one, one, alpha=2.0315).item() == 2.0315


@bug("float64-attention")
def test_attention_keeps_its_scale_in_float64():
    q, kv = wide([[[[1.0]]]]), wide([[[[0.0], [1.0]]]])
    attended = mx.fast.scaled_dot_product_attention(q, kv, kv, scale=0.7)
    assert attended.item() == in_float64(1 / (1 + math.exp(-0.7)))


@bug("float64-rope")
def test_rope_keeps_float64():
    assert nn.RoPE(2)(wide([[[1.0, 0.0], [1.0, 0.0]]]))[0, 1, 0].item() == in_float64(math.cos(1))
