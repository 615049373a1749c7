"""Naming a backend, and starting a new one."""

import pytest
from harness import check_here, conformance


@pytest.mark.parametrize("case", ["adamw/mlp", "model/gpt", "float64/mlp"])
def test_the_array_api_backend_takes_a_namespace(case):
    result = check_here("array_api:array_api_strict", case)
    assert (result.backend, result.status) == ("array_api:array_api_strict", "pass")


def test_jax_numpy_runs_and_says_when_it_has_no_float64(tmp_path):
    pytest.importorskip("jax")
    printed = conformance(
        "run", "array_api:jax.numpy", "-k", "linear/plain or float64/mlp", cwd=tmp_path
    ).stdout
    assert "1 pass, 1 unsupported" in printed
    assert "jax.numpy has no float64 as it is configured" in printed


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("array_api", "name a namespace"),
        ("array_api:nowhere", "No module named 'nowhere'"),
        ("array_api:json", "json is no array API namespace"),
        ("numpy:torch", "takes nothing after a colon"),
    ],
)
def test_a_bad_namespace_is_refused(backend, cause, tmp_path):
    run = conformance("run", backend, cwd=tmp_path)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert cause in run.stderr


@pytest.mark.parametrize(
    ("name", "cause"), [("../up", "cannot name"), ("torch", "already installed"), ("mine", "File exists")]
)
def test_new_adapter_overwrites_nothing(name, cause, tmp_path):
    (kept := tmp_path / "conformance-mine").mkdir()
    run = conformance("new-adapter", name, cwd=tmp_path)
    assert run.returncode == 2
    assert cause in run.stderr
    assert list(tmp_path.rglob("*")) == [kept]
