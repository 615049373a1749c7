"""The catalogue on each real framework."""

import pytest

from conformance.cases import catalogue, is_small

megengine = pytest.mark.megengine


def first_of_each_family(count, *others):
    """Every case runs here on PyTorch. On other backends the rest is left to `nox` and `nox -s full`."""
    families = {}
    for case in filter(is_small, catalogue().values()):
        families.setdefault(case.name.partition("/")[0], []).append(case.name)
    return " or ".join([*(name for names in families.values() for name in names[:count]), *others])


UPDATES = (
    "sgd or adam or adag or adad or adaf or rmsprop or rprop or radam or params/ or layout or resume"
    " or scaler/ or weights/ or sparse or clip/ or schedule/ or mixed/ or ema/"
)


# The least number that must really run, so that cases cannot slip into `unsupported` unseen.
@pytest.mark.parametrize(
    ("backend", "options", "least", "bugs"),
    [
        ("numpy", ["-k", first_of_each_family(3)], 130, set()),
        ("torch", [], 450, set()),
        ("torch", ["--mode", "foreach", "-k", UPDATES], 290, {"foreach-nesterov-gradient"}),
        (
            "torch",
            ["--mode", "fused", "-k", UPDATES],
            190,
            {"fused-sgd-16-bit", "fused-resume-layout", "fused-strided-parameter"},
        ),
        (
            "jax",
            [
                "-k",
                first_of_each_family(2, "skip/", "loss/ctc", "loss/z-loss", "kernel/cudnn-attention-bf16"),
            ],
            100,
            {"multisteps-keeps-non-finite", "rprop-one-step-late"},
        ),
        pytest.param(
            "megengine",
            ["-k", first_of_each_family(5, "kernel/conv-float32")],
            90,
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
