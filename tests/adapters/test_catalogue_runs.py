"""The catalogue on each real framework."""

import pytest

megengine = pytest.mark.megengine
# Variations on other cases are left to `nox` and `nox -s full`, but for PyTorch's default mode.
JAX_REPEATS = (
    "scaler/adam or resume/into or layout or fresh or maximize or betas or operator or mnistnet or -adamw"
    " or (scaler/sgd and decay) or (kernel/ and not (cudnn-attention-bf16 or vocabulary))"
    " or (llama and not (soft-caps or packing/llama)) or (mixtral and not packed) or packing/window"
)
SMALL = "not (mnistnet or kernel/ or large or llama or mixtral or attend/ or packing/)"
UPDATES = (
    "sgd or adam or adag or adad or adaf or rmsprop or rprop or radam or params/ or layout or resume"
    " or scaler/ or weights/ or sparse or clip/ or schedule/ or mixed/ or ema/"
)


# The least number that must really run, so that cases cannot slip into `unsupported` unseen.
@pytest.mark.parametrize(
    ("backend", "options", "least", "bugs"),
    [
        ("numpy", ["-k", SMALL], 390, set()),
        ("torch", [], 450, set()),
        ("torch", ["--mode", "foreach", "-k", UPDATES], 290, {"foreach-nesterov-gradient"}),
        (
            "torch",
            ["--mode", "fused", "-k", UPDATES],
            190,
            {"fused-sgd-16-bit", "fused-resume-layout", "fused-strided-parameter"},
        ),
        ("jax", ["-k", f"not ({JAX_REPEATS})"], 230, {"multisteps-keeps-non-finite", "rprop-one-step-late"}),
        pytest.param(
            "megengine",
            ["-k", "not kernel/ or kernel/conv-float32"],
            205,
            {"lstm-backward", "lamb-constructor"},
            marks=megengine,
        ),
    ],
    ids=["numpy", "torch", "torch-foreach", "torch-fused", "jax", "megengine"],
)
def test_every_case_holds_and_the_known_bugs_are_found(sound_run, backend, options, least, bugs):
    pytest.importorskip(backend)
    results = sound_run(backend, *options)
    assert sum(result.status in ("pass", "convention") for result in results) >= least
    assert {bug.split(":")[0] for result in results for bug in result.known_bugs} >= bugs


def test_no_false_alarm_where_autodiff_and_kernels_pass_on_a_means_error_differently(sound_run):
    pytest.importorskip("jax")
    results = sound_run("jax", "--seeds", 20, "-k", "batchnorm/large-mean")
    assert {result.status for result in results} == {"convention"}


@pytest.mark.parametrize("backend", ["torch", "jax", pytest.param("megengine", marks=megengine)])
def test_no_false_alarm_on_a_few_fresh_seeds(sound_run, backend):
    pytest.importorskip(backend)
    results = sound_run(backend, "--seeds", 3, "-k", "model/ or adamw/fresh or norm/ or autocast/mlp")
    assert sum(result.status in ("pass", "convention") for result in results) >= 30
