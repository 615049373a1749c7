"""examples/components, on the real packages. `nox -s components` runs every case of each."""

import pytest
from components import assert_pass, result_of
from manual import ROOT

from conformance import spec
from conformance.adapter import InputError
from conformance.adapters.torch import swap
from conformance.runner.backends import load_adapter

torch = pytest.importorskip("torch")


def example(name):
    return load_adapter(str(ROOT / "examples" / "components" / f"{name}.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "package", "case"),
    [
        ("rms_norm", "transformers", "in-bf16/block/rmsnorm"),
        ("lion", "lion_pytorch", "wide/lion/decay"),
        ("adamw_bf16_jax", "optax", "adamw/mlp"),
        pytest.param("adamw_8bit", "torchao", "wide/adamw/fresh", marks=pytest.mark.full),
    ],
)
def test_an_example_passes(name, package, case):
    pytest.importorskip(package)
    assert_pass(example(name), case)


@pytest.fixture
def adamw_8bit():
    return pytest.importorskip("torchao.optim").AdamW8bit


@pytest.mark.full
def test_torchaos_adamw_gets_no_pass_without_quantising(adamw_8bit):
    assert result_of(example("adamw_8bit"), "adamw/mlp").status == "unsupported"
    with pytest.raises(InputError, match="keeps exp_avg quantised"):
        result_of(swap(spec.AdamW, adamw_8bit), "wide/adamw/mlp")


def stepped(kind, gradient, **options):
    weight = torch.nn.Parameter(torch.ones_like(gradient))
    weight.grad, optimizer = gradient, kind([weight], **options)
    optimizer.step()
    return weight, optimizer.state[weight]


@pytest.mark.full
def test_what_is_declared_about_torchao_holds_without_this_package(adamw_8bit):
    with pytest.raises(Exception, match=r"aten\.maximum"):
        stepped(adamw_8bit, torch.ones(4096), amsgrad=True)

    square = stepped(adamw_8bit, torch.full((4096,), 3.87e-7))[1]["exp_avg_sq"].dequantize()[0]
    assert abs(square / (0.001 * 3.87e-7**2) - 1) > 0.1  # a block's largest element should be exact

    weight, _ = stepped(adamw_8bit, torch.ones(3, dtype=torch.float64))
    assert torch.equal(weight, weight.float().double())
