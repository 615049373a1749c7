"""Naming a backend, and starting a new one."""

from pathlib import Path

import numpy as np
import pytest
import unruly_adapter
from harness import check_here, conformance

from conformance.runner.backends import load_adapter, requirements
from conformance.runner.known_bugs import read_declarations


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


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [("numpy>=99", f"needs numpy>=99, and {np.__version__} is installed"), ("numpy 2", "should look like")],
)
def test_a_release_older_than_the_adapter_states_is_refused_once(wanted, cause, tmp_path):
    text = Path(unruly_adapter.__file__).read_text().replace('("numpy",)', f'("{wanted}",)')
    (tmp_path / "new.py").write_text(text)
    run = conformance("run", "new.py", cwd=tmp_path)
    assert (run.returncode, run.stdout, run.stderr.count("\n"), cause in run.stderr) == (2, "", 1, True)


@pytest.mark.parametrize(
    "name", ["jax", "keras_jax", "keras_torch", "megengine", "mlx", "torch", "torchrec", "transformers"]
)
def test_each_built_in_adapter_states_its_oldest_release(name):
    adapter = load_adapter(name)
    assert requirements(adapter)[0].specifier
    declared = read_declarations(adapter.declarations)
    for entry in (*declared.convention, *declared.bug):
        assert (bool(entry.seen), entry.versions) == (True, ""), entry.summary
    for bug in declared.bug:
        assert bug.describes_tensors or not bug.tensors, bug.name
        assert bug.describes_error or not bug.error, bug.name
