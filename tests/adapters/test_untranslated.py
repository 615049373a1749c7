"""A layer or optimizer that is newer than an adapter is unsupported there, and no error."""

from importlib import import_module

import pytest
from harness import check_here

from conformance import spec


@pytest.mark.parametrize(
    ("backend", "module", "table", "part"),
    [
        ("torch", "layers", "LAYERS", spec.Tanh),
        ("jax", "model", "_LAYERS", spec.Tanh),
        ("jax", "optimizers", "_OPTIMIZERS", spec.SGD),
        ("mlx", "model", "_LAYERS", spec.Tanh),
        ("mlx", "model", "_LAYERS", spec.Linear),  # it builds those with weights ahead of the others
        pytest.param("megengine", "model", "_LAYERS", spec.Tanh, marks=pytest.mark.megengine),
    ],
)
def test_a_part_without_a_row(backend, module, table, part, monkeypatch):
    pytest.importorskip(backend)
    monkeypatch.delitem(getattr(import_module(f"conformance.adapters.{backend}.{module}"), table), part)
    result = check_here(backend, "sgd/mlp", "eager")
    assert (result.status, result.message) == (
        "unsupported",
        f"the adapter does not translate {part.__name__}",
    )
