"""The catalogue on each real framework."""

import json

import pytest
from harness import conformance

megengine = pytest.mark.megengine
# JAX compiles each case, so variations on others are left to `nox` and `nox -s full`.
JAX_REPEATS = "scaler/adam or resume/into or layout or fresh or maximize or betas or operator or mnistnet"


def run(tmp_path, backend, *options):
    pytest.importorskip(backend)
    printed = conformance("run", backend, *options, "--out", tmp_path)
    assert printed.returncode == 0, printed.stdout[-6000:] + printed.stderr[-2000:]
    results = json.loads(conformance("report", tmp_path, "--format", "json").stdout)["results"]
    assert not [result["case"] for result in results if result["stale"]]
    return results


# The least number that must really run, so that cases cannot slip into `unsupported` unseen.
@pytest.mark.parametrize(
    ("backend", "options", "least", "bugs"),
    [
        ("numpy", ["-k", "not mnistnet"], 390, set()),
        ("torch", [], 420, set()),
        ("torch", ["--mode", "foreach", "-k", "not mnistnet"], 390, {"foreach-nesterov-gradient"}),
        (
            "torch",
            ["--mode", "fused", "-k", "not mnistnet"],
            270,
            {"fused-sgd-16-bit", "fused-resume-layout", "fused-strided-parameter"},
        ),
        ("jax", ["-k", f"not ({JAX_REPEATS})"], 255, {"multisteps-keeps-non-finite", "rprop-one-step-late"}),
        pytest.param("megengine", [], 205, {"lstm-backward", "lamb-constructor"}, marks=megengine),
    ],
    ids=["numpy", "torch", "torch-foreach", "torch-fused", "jax", "megengine"],
)
def test_every_case_holds_and_the_known_bugs_are_found(tmp_path, backend, options, least, bugs):
    results = run(tmp_path, backend, *options)
    assert sum(result["status"] in ("pass", "convention") for result in results) >= least
    assert {bug.split(":")[0] for result in results for bug in result["known_bugs"]} >= bugs


def test_no_false_alarm_where_autodiff_and_kernels_pass_on_a_means_error_differently(tmp_path):
    results = run(tmp_path, "jax", "--seeds", 20, "-k", "batchnorm/large-mean")
    assert {result["status"] for result in results} == {"convention"}


@pytest.mark.parametrize("backend", ["torch", "jax", pytest.param("megengine", marks=megengine)])
def test_no_false_alarm_on_a_few_fresh_seeds(tmp_path, backend):
    results = run(tmp_path, backend, "--seeds", 3, "-k", "model/ or adamw/fresh or norm/ or autocast/mlp")
    assert sum(result["status"] in ("pass", "convention") for result in results) >= 30
