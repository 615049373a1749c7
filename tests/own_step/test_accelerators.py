"""Correct arithmetic of GPUs raises no alarm, and hides no fault. All of it is emulated on the CPU."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
from own_steps import Applying, classified, examples, mlp, nn, torch, training
from verdicts import assert_right, assert_undecided, assert_wrong, each_of

import conformance

pytest.importorskip("torch")

import gpu_arithmetic
from gpu_kernels import Graph, Kernels, allowing, atomic, convnet, convolving, images, in_tf32, tokens

from conformance.frameworks.torch import formats
from conformance.frameworks.torch.kernels import Replaying

UNSEEDED = random.SystemRandom()
NOT_ARITHMETIC = ["derivative", "update", "clip", "split", "rows", "causal", "packing", "padding"]


def arithmetic(**arguments):
    """Without the checks that no kernel's rounding reaches, for speed."""
    return training(deliberate=NOT_ARITHMETIC, **arguments)


def in_bf16(run, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return classified(run, batch)


def reach(result):
    """The smallest error of the gradient that it would have seen."""
    return next(float(line.split()[4]) for line in result.untested if line.startswith("errors of precision"))


def worst_replayed(emulation, compute):
    with emulation, Replaying(found := [], 1 << 30):
        compute()
    assert emulation.calls
    return max(each.score for each in found)


def offset_norm():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4))


def offset_examples(count=256, by=100):
    """Behind a norm, the terms of the first layer's gradient cancel. Sorted, they do so only in the end."""
    inputs, labels = examples(count)
    return inputs + by, labels.sort().values


def chain():
    layers = [nn.Linear(32, 32, bias=False) for _ in range(24)]
    for each in layers:
        nn.init.orthogonal_(each.weight)
    return nn.Sequential(nn.Linear(6, 32), *layers, nn.Linear(32, 4))


IN_TF32 = {
    "MLP": training(),
    "convnet": arithmetic(model=convnet, batch=images),
    "terms that cancel": arithmetic(model=offset_norm, batch=offset_examples),
    "errors that lean one way": arithmetic(model=chain),
}


@pytest.mark.parametrize("truncate", [True, pytest.param(False, marks=pytest.mark.full)])
@each_of(IN_TF32, full=["errors that lean one way", "convnet"])
def test_tf32_passes_where_it_is_allowed(row, truncate):
    with allowing("tf32", "matmul", "conv"), in_tf32(truncate=truncate):
        assert reach(assert_right(row)) > 1e-3


def test_tf32_fails_where_it_is_not_allowed():
    with allowing("tf32", "matmul"), in_tf32():
        assert_wrong(IN_TF32["convnet"], r"convolution\(float32.* is wrong")
    with allowing("tf32", "conv"), in_tf32():
        assert_wrong(IN_TF32["convnet"], r"addmm\(float32.* is wrong")


@pytest.mark.full
def test_tf32_does_not_excuse_bf16():
    def product(a, b):
        return a.bfloat16().float() @ (b.view(torch.int32) & -(1 << 17)).view(torch.float32)

    with allowing("tf32", "matmul"), gpu_arithmetic.Products(product):
        assert_wrong(arithmetic(), r"mm\(float32.* is wrong")
    with allowing("bf16", "matmul"), gpu_arithmetic.Products(product):
        assert_right(arithmetic())


def test_a_switch_that_changes_nothing_leaves_the_bound_sharp():
    with allowing("tf32", "matmul", has_hardware=False):
        assert reach(assert_right(arithmetic())) < 1e-5
    with allowing("tf32", "conv", "rnn"):
        assert reach(assert_right(arithmetic())) < 1e-5


SWITCHES = {  # the formats of CUDA's matmul, conv and rnn, and of the CPU's
    "pass": "f t t f f f",
    "b.cuda.matmul.allow_tf32 = True; b.cudnn.allow_tf32 = False": "t f f f f f",
    "b.cudnn.enabled = False": "f f f f f f",
    "torch.set_float32_matmul_precision('medium')": "t t t b f f",
    "b.fp32_precision = 'tf32'": "t t t t t t",
    "b.cudnn.conv.fp32_precision = 'ieee'; b.mkldnn.rnn.fp32_precision = 'bf16'": "f f t f f b",
    "b.cuda.matmul.allow_tf32 = False; b.cuda.matmul.fp32_precision = 'tf32'": "t t t f f f",
}


@pytest.mark.filterwarnings("ignore:.*(fork|TF32)")
@pytest.mark.parametrize("statement", SWITCHES)
def test_the_switches_are_read_however_they_were_set(statement, monkeypatch):
    if ".fp32_precision" in statement and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("PyTorch has these from 2.9 on")
    monkeypatch.setattr(formats, "has_hardware", lambda *_: True)

    def read():
        exec(statement, {"torch": torch, "b": torch.backends})
        places = [(kind, torch.device(on)) for on in ("cuda", "cpu") for kind in ("matmul", "conv", "rnn")]
        answers.put(" ".join(formats.product_format(*each)[0] for each in places))

    context = torch.multiprocessing.get_context("fork")  # as no call puts all switches back
    answers, child = context.Queue(), context.Process(target=read)
    child.start()
    assert answers.get(timeout=60) == SWITCHES[statement]
    child.join()


@pytest.mark.parametrize(
    ("capability", "override", "due"),
    [((9, 0), "", "tf32"), ((7, 5), "", "float32"), ((9, 0), "0", "float32")],
)
def test_tf32_needs_a_gpu_that_has_it(capability, override, due, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    assert formats.product_format("conv", torch.device("cuda")) == due


@pytest.mark.parametrize("convolve", [gpu_arithmetic.winograd, gpu_arithmetic.fft_conv])
def test_a_convolution_by_another_algorithm(convolve):
    with convolving(convolve) as emulation:
        assert reach(assert_right(arithmetic(model=partial(convnet, 1, depth=1), batch=images))) < 2e-5
    assert emulation.calls


def test_a_convolution_that_is_a_little_off():
    with convolving(lambda *arguments: gpu_arithmetic.winograd(*arguments) * (1 + 3e-5)):
        assert_wrong(arithmetic(model=convnet, batch=images), r"convolution\(float32.* is wrong")


@pytest.mark.full
@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("convolve", [gpu_arithmetic.winograd, gpu_arithmetic.fft_conv])
def test_convolutions_of_many_shapes_keep_clear_of_the_limit(convolve, kernel):
    def score(channels, size, power):
        x, grad = (torch.randn(2, count, size, size) ** power for count in (channels, 4))
        layer = nn.Conv2d(channels, 4, kernel, padding=kernel // 2, bias=False)
        return worst_replayed(convolving(convolve), lambda: layer(x.requires_grad_()).backward(grad))

    torch.manual_seed(0)
    shapes = [(channels, size) for channels in (1, 3, 16, 64) for size in (4, 8, 15)]
    assert max(score(*shape, power) for shape in shapes for power in (1, 2, 5) for _ in range(5)) < 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sum_that_is_split_and_added_in_16_bits(dtype, request):
    torch.manual_seed(0)
    terms = torch.randn(2048, 8).sort(0).values
    left, right = (torch.randn(8, 2048) / 8 + 1).to(dtype), (terms - terms.mean(0)).to(dtype)
    emulation = gpu_arithmetic.Products(gpu_arithmetic.split_k, [dtype])
    assert worst_replayed(emulation, lambda: left @ right) < 5
    for name in ("bf16", "fp16"):
        allow = partial(setattr, torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction")
        request.addfinalizer(partial(allow, True))
        allow(False)
    assert worst_replayed(emulation, lambda: left @ right) > 8


@pytest.mark.full
def test_a_step_with_split_sums():
    step = arithmetic(model=offset_norm, batch=partial(offset_examples, 4096, 10), loss=in_bf16)
    with gpu_arithmetic.Products(gpu_arithmetic.split_k, [torch.bfloat16]):
        assert_right(step)


def test_a_sum_that_is_kept_in_16_bits_throughout_is_wrong():
    ones = torch.ones(1024, 2, dtype=torch.bfloat16)  # it stops growing at 256
    emulation = gpu_arithmetic.Products(partial(gpu_arithmetic.split_k, length=1, most=1024), [ones.dtype])
    assert worst_replayed(emulation, lambda: ones.T @ ones) > 8


def test_a_common_token_gets_a_long_sum():
    torch.manual_seed(0)
    ids, terms = torch.randint(20_000, [16_384]) * (torch.rand(16_384) < 0.5), torch.randn(16_384, 8) + 10
    assert worst_replayed(atomic(), lambda: torch.zeros(20_000, 8).index_add(0, ids, terms)) < 2


@pytest.mark.parametrize("loss", [classified, pytest.param(in_bf16, marks=pytest.mark.full)])
def test_sums_in_any_order(loss):
    with atomic():
        result = assert_right(training(model=Graph, batch=tokens, loss=loss))
    assert "repeats only up to rounding" in result.summary()


@pytest.mark.full
def test_sums_in_any_order_need_no_float64(monkeypatch):
    monkeypatch.setattr("conformance.frameworks.torch.runner.free_bytes", lambda: 0)
    with atomic():
        result = conformance.verify_step(**training(model=Graph, batch=tokens))
        assert {row.ok for row in result.rows if row.group == "repeat"} == {True}
        assert_wrong(training(model=partial(Graph, unseeded_dropout), batch=tokens), "does not repeat")


def unseeded_dropout(x):
    return x * x.new_empty(x.shape).bernoulli_(0.9, generator=unseeded())


def unseeded():
    return torch.Generator().manual_seed(UNSEEDED.getrandbits(60))


def racing(size):
    """As a kernel that reads what is not yet written, and that float64 does not reach."""
    return lambda x: x if x.dtype == torch.float64 else x + size * torch.randn(x.shape, generator=unseeded())


def leftovers(op, *args, **kwargs):
    return op(*args, **kwargs).uniform_(0, 1e-3, generator=unseeded())


RANDOM = {
    "unseeded dropout": (unseeded_dropout, nullcontext),
    "memory that is never set": (lambda x: x + torch.empty_like(x), partial(Kernels, empty_like=leftovers)),
    "a race in float32 alone": (racing(1e-3), nullcontext),
}


@each_of(RANDOM)
def test_sums_in_any_order_hide_no_randomness(row):
    after, emulation = row
    with atomic(), emulation():
        assert_wrong(training(model=partial(Graph, after), batch=tokens), "does not repeat")


@pytest.mark.full
def test_sums_in_any_order_hide_no_wrong_gradient():
    with atomic():
        assert_wrong(training(model=partial(Graph, lambda x: x + 1e-3 * x.detach()), batch=tokens), "detach")


def test_one_run_that_takes_another_branch_is_a_doubt():
    calls = iter([1.5])
    with Kernels(gelu=lambda op, x, **options: op(x, **options) * next(calls, 1)):
        assert_undecided(training(model=lambda: mlp(Applying(nn.GELU()))), "another batch")
