"""Correct arithmetic of GPUs raises no false alarm, and the allowance for it hides no wrong kernel."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import msgspec
import pytest
from components import result_of

from conformance import spec
from conformance.adapters.torch import ADAPTER
from conformance.cases import catalogue, is_small

torch = pytest.importorskip("torch")
gpu = pytest.importorskip("gpu_arithmetic")

HALVES = (torch.bfloat16, torch.float16)
EMULATIONS = {
    "tf32": partial(gpu.Products, gpu.tf32_product),
    "tf32-truncated": partial(gpu.Products, partial(gpu.tf32_product, truncate=True)),
    "tf32-convolutions": partial(gpu.TF32Convolutions, truncate=True),
    "winograd": partial(gpu.Convolutions, gpu.winograd, [(3, 3), (5, 5)]),
    "fft": partial(gpu.Convolutions, gpu.fft_conv),
    "split-k": partial(gpu.Products, partial(gpu.split_k, most=128), HALVES),
    "tensor-cores": partial(gpu.Products, gpu.tensor_cores, HALVES),
    "atomics": partial(gpu.Products, gpu.shuffled),
    "flash-attention": gpu.Attention,
}
LONG_BATCH = spec.Case(  # the terms of its weight's gradient have one sign
    name="long-batch",
    model=(spec.Linear("fc", 8, 8),),
    data=spec.Data((8192, 8), mean=3.0),
    loss=spec.MSE(),
    optimizer=spec.SGD(lr=0.1),
    precision="bf16-autocast",
    steps=1,
)


def on_an_ampere():
    """The adapter reads PyTorch's real flags, as it would on such a GPU."""
    return patch("conformance.adapters.torch.arithmetic._has_tf32", return_value=True)


def emulated(name, case):
    """None if the case has nothing for this emulation to compute."""
    mode, emulation = "tf32" if name in ("tf32", "tf32-truncated") else "eager", EMULATIONS[name]()

    def build(case, _, device):
        trainer = ADAPTER.build(case, mode, device)
        trainer.train_step = partial(within, emulation, trainer.train_step)
        return trainer

    with on_an_ampere() if "tf32" in name else nullcontext():
        result = result_of(replace(ADAPTER, build=build), case)
    return result if emulation.calls else None


def within(context, function, *args):
    with context:
        return function(*args)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("tf32", "adamw/mlp"),
        ("tf32-truncated", "adafactor/tiny-gradients"),
        ("tf32-convolutions", "model/resnet"),
        ("winograd", "kernel/conv-float32"),
        ("winograd", "conv/padded"),
        ("fft", "conv/plain"),
        ("split-k", "kernel/split-k-fp16"),
        ("split-k", LONG_BATCH),
        ("tensor-cores", "kernel/tensor-cores-bf16"),
        ("atomics", "linear/sequences"),
        ("flash-attention", "attention/causal-padded"),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_no_false_alarm(name, case):
    result = emulated(name, case)
    assert result.status == "pass", result.summary()


@pytest.mark.full
@pytest.mark.parametrize("name", EMULATIONS)
def test_no_false_alarm_in_any_case_on_seeds_that_the_bound_was_not_tuned_on(name, record_property):
    def concerns(case):
        features = spec.features(case)
        kinds = {
            "winograd": "conv",
            "fft": "conv",
            "tf32-convolutions": "conv",
            "flash-attention": "attention",
        }
        in_16_bits = "16" in case.precision
        return (
            kinds[name] in features if name in kinds else in_16_bits == (name in ("split-k", "tensor-cores"))
        )

    cases = [case for case in catalogue().values() if concerns(case) and case.precision != "tf32"]
    seeds = range(9001, 9011 if name == "winograd" else 9003)  # few cases have its kernels
    seeded = (
        msgspec.structs.replace(case, seed=seed, kernel="any")  # an emulation misses the real one
        for case in cases
        for seed in (seeds if is_small(case) else seeds[:1])
    )
    results = [
        result for case in seeded if (result := emulated(name, case)) and result.status != "unsupported"
    ]
    worst = max(finding.score or 0 for result in results for finding in result.stages.values())
    print(f"\n{name}: {len(results)} runs, worst score {worst}")
    assert len(results) >= 10
    assert [result.summary() for result in results if result.status not in ("pass", "known")] == []


def test_tf32_fails_where_the_settings_do_not_allow_it():
    with gpu.Products(gpu.tf32_product), on_an_ampere():
        assert result_of(ADAPTER, "linear/plain").status == "fail"  # by default only cuDNN may use it
    with gpu.TF32Convolutions(), on_an_ampere():
        allowed, forbidden = (result_of(ADAPTER, "conv/padded", mode) for mode in ("eager", "ieee"))
    assert (allowed.status, forbidden.status) == ("pass", "fail")
    assert "products in tf32" in allowed.evidence
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


@pytest.mark.parametrize(("case", "mode"), [("kernel/tensor-cores-float32", "tf32"), ("tf32/mlp", "eager")])
def test_tf32_has_to_show_in_the_numbers(case, mode):
    with on_an_ampere():
        ignored = result_of(ADAPTER, case, mode)
        with gpu.Products(gpu.tf32_product):
            obeyed = result_of(ADAPTER, case, mode)
    assert (ignored.status, obeyed.status) == ("inconclusive", "pass")
    assert ignored.message.startswith("TF32 was not engaged")


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        (
            "kernel/split-k-bf16",
            gpu.Products(lambda a, b: a[:, 256:] @ b[256:] if len(b) > 256 else a @ b, HALVES),
        ),
        (
            "kernel/conv-float32",
            gpu.Convolutions(
                lambda x, w, padding: gpu.winograd(x, gpu.tf32(w).detach() + w - w.detach(), padding)
            ),
        ),
    ],
    ids=["one part of 32 is dropped", "Winograd's filters are in TF32"],
)
def test_a_wrong_kernel_still_fails(case, wrong):
    with wrong:
        assert result_of(ADAPTER, case).stage == "forward"
