"""A user's layer, attention, loss or compiler in place of PyTorch's."""

from functools import partial

import pytest
from components import assert_pass, result_of
from harness import conformance

from conformance import spec
from conformance.adapter import InputError
from conformance.adapters.torch import Stored, swap
from conformance.runner.python_file import defined_in

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class Norm(nn.Module):
    def __init__(self, features, eps):
        super().__init__()
        self.gain, self.eps = nn.Parameter(torch.ones(features)), eps

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.gain


def one_pass(x, weight, bias, eps):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + eps) * weight + bias


def attention(q, k, v, is_causal, scale=1.0):
    scores = q @ k.mT * (scale * q.shape[-1] ** -0.5)
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) & is_causal
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


def test_a_module_passes_under_its_own_names():
    adapter = swap(spec.RMSNorm, Norm, state={"weight": "gain"})
    assert_pass(adapter, "rmsnorm/low-variance", "kernel/rmsnorm-float32")
    assert_pass(adapter, "rmsnorm/rows", mode="checkpointed")
    assert result_of(adapter, "rmsnorm/rows").evidence == "Norm ran"


def test_a_function_is_given_the_layers_tensors():
    assert_pass(
        swap(spec.Linear, lambda x, weight, bias: functional.linear(x, weight, bias)),
        "params/tied-sgd",
        "linear/no-bias",
    )
    assert_pass(swap(spec.GELU, lambda x: functional.gelu(x)), "residual/mlp")
    assert (
        result_of(swap(spec.Linear, lambda x, weight: x @ weight.T), "linear/plain").status == "unsupported"
    )

    def batch_norm(x, weight, bias, running_mean, running_var, frozen, momentum, eps):
        return functional.batch_norm(x, running_mean, running_var, weight, bias, not frozen, momentum, eps)

    assert_pass(swap(spec.BatchNorm, batch_norm), "batchnorm/settings", "batchnorm/frozen")


def test_a_one_pass_variance_is_named():
    adapter = swap(spec.LayerNorm, one_pass)
    assert_pass(adapter, "layernorm/rows")
    result = result_of(adapter, "layernorm/large-mean")
    assert (result.status, [cause.split(":")[0] for cause in result.diagnosis]) == (
        "fail",
        ["norm-one-pass-variance"],
    )


def test_attention_is_swapped_between_its_projections():
    assert_pass(swap(spec.Attention, attention), "attention/rotary", "attention/plain")
    assert (
        result_of(swap(spec.Attention, attention), "attention/padded").message == "attention takes no padded"
    )
    wrong = swap(spec.Attention, lambda q, k, v: attention(q, k, v, False, 1.01))
    assert result_of(wrong, "attention/plain").stage == "forward"


def test_a_loss_is_held_to_the_settings_that_it_takes():
    def over_all_labels(logits, labels, ignore_index):
        return functional.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none").mean()

    adapter = swap(spec.CrossEntropy, over_all_labels)
    assert_pass(adapter, "loss/cross-entropy", "model/gpt")
    assert result_of(adapter, "loss/ignored-labels").status == "fail"
    assert result_of(adapter, "loss/label-smoothing").status == "unsupported"


def test_a_component_that_falls_back_is_inconclusive():
    def fused_where_it_fits(x, weight, bias, eps):
        fits = x.shape[-1] % 4 == 0
        return (
            functional.layer_norm(x, weight.shape, weight, bias, eps)
            if fits
            else one_pass(x, weight, bias, eps)
        )

    adapter = swap(spec.LayerNorm, fused_where_it_fits, kernel="aten::native_layer_norm")
    assert_pass(adapter, "residual/transformer")
    result = result_of(adapter, "layernorm/rows")
    assert (result.status, result.message) == ("inconclusive", "the profiler saw no aten::native_layer_norm")


class Refusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        raise ImportError("no Triton")


@torch.library.custom_op("ours::refusing", mutates_args=())
def refusing(x: torch.Tensor) -> torch.Tensor:
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(("kernel", "name"), [(Refusing.apply, "Refusing"), (refusing, "ours::refusing")])
def test_a_kernel_that_raised_did_not_run(kernel, name):
    def silu(x):
        try:
            return kernel(x)
        except (ImportError, RuntimeError):
            return functional.silu(x)

    result = result_of(swap(spec.SiLU, silu, kernel=name), "activation/silu")
    assert (result.status, result.message.partition(",")[0]) == ("inconclusive", f"{name} raised")


@pytest.mark.parametrize(
    ("silu", "case"),
    [
        (lambda x: functional.silu(x) * (x.ndim == 2), "block/silu"),
        (lambda x: functional.silu(x) * (x.dtype == torch.float32), "in-bf16/activation/silu"),
    ],
)
def test_a_layer_is_also_tried_on_sequences_and_in_bf16(silu, case):
    assert_pass(swap(spec.SiLU, lambda x: functional.silu(x)), case)
    assert result_of(swap(spec.SiLU, silu), case).status == "fail"


def test_a_setting_that_is_pinned_stays():
    assert result_of(swap(spec.LayerNorm, partial(one_pass, eps=1e-2)), "layernorm/rows").status == "fail"


@pytest.mark.slow
def test_a_compiler_passes_fails_or_did_not_run():
    def swaps_tanh(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = torch.sigmoid
        graph.recompile()
        return graph.forward

    assert_pass(swap("compile", lambda graph, inputs: graph.forward), "sgd/mlp")
    assert result_of(swap("compile", swaps_tanh), "sgd/mlp").stage == "forward"
    with torch.compiler.set_stance("force_eager"):
        assert result_of(swap("compile", swaps_tanh), "sgd/mlp").status == "inconclusive"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: swap(nn.RMSNorm, Norm), "cannot be swapped"),
        (lambda: swap(spec.RMSNorm, Norm(3, 0.1).gain), "no function or class"),
        (lambda: swap(spec.RMSNorm, Norm, name="../up"), "goes into a folder's"),
        (lambda: swap(spec.AdamW, Norm, state={"exp_average": "m"}), "did you mean 'exp_avg'"),
        (lambda: Stored(decode=abs), "both decode and encode"),
        (lambda: Stored(dtype="bf16"), "unknown dtype"),
        (lambda: result_of(swap(spec.MSE, lambda x, y: x - y), "loss/mse"), "has to return the mean loss"),
        (lambda: Stored(bits=1), "from 4 to 16 bits"),
        (
            lambda: result_of(swap(spec.RMSNorm, Norm), "rmsnorm/rows"),
            "keeps no weight in its state, which has gain",
        ),
        (
            lambda: result_of(swap(spec.RMSNorm, lambda: nn.RMSNorm(3)), "rmsnorm/rows"),
            r"where \(19,\) is due",
        ),
        (
            lambda: result_of(swap(spec.RMSNorm, lambda features: nn.LayerNorm(features)), "rmsnorm/rows"),
            "has a parameter bias",
        ),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.slow
def test_a_function_of_the_users_file_can_be_compiled(tmp_path):
    (tmp_path / "ours.py").write_text("import torch\ndef silu(x): return x * torch.sigmoid(x)")
    silu, x = defined_in(tmp_path / "ours.py", "silu"), torch.ones(2)
    compiled = torch.compile(lambda x: silu(x), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), silu(x))


@pytest.mark.slow
def test_the_command_runs_the_cases_of_a_component_and_refuses_one_that_does_not_fit(tmp_path):
    head = "from conformance import spec\nfrom conformance.adapters.torch import swap\n"
    (tmp_path / "right.py").write_text(head + "from beside import silu\nADAPTER = swap(spec.SiLU, silu)")
    (tmp_path / "beside.py").write_text("def silu(x): return x * x.sigmoid()")
    (tmp_path / "unfit.py").write_text(head + "ADAPTER = swap(spec.SiLU, lambda y: y)")
    right = conformance("run", "right.py", "-k", "not (llama or swiglu or packing)", cwd=tmp_path)
    assert (right.returncode, "torch+silu cpu: 4 pass, 1 unsupported" in right.stdout) == (0, True)
    unfit = conformance("run", "unfit.py", cwd=tmp_path)
    assert (unfit.returncode, "asks for y" in unfit.stderr) == (2, True)
