"""Correct steps of graphs that meet the edges of the noise model."""

import contextlib

import pytest
from components import result_of

from conformance import spec
from conformance.runner.backends import load_adapter

torch = pytest.importorskip("torch")


def case(*model, shape, precision="bf16-autocast"):
    data, optimizer = spec.Data(shape), spec.SGD(lr=0.1)
    return spec.Case(
        name="c", model=model, data=data, loss=spec.MSE(), optimizer=optimizer, precision=precision, steps=1
    )


def test_a_row_of_zeros_into_a_norm_gets_no_negative_variance():
    depth = spec.Dropout("depth", 0.5, whole_examples=True)
    zeros = case(
        spec.Linear("a", 8, 8), depth, spec.RMSNorm("norm", 8), spec.Linear("b", 8, 8), shape=(12, 8)
    )
    assert result_of(load_adapter("torch"), zeros).status == "pass"


def test_a_model_that_autocast_leaves_in_float32_shows_it_by_its_rounding(monkeypatch):
    residual = case(spec.Residual((spec.Linear("fc", 8, 8),)), shape=(5, 8))
    assert result_of(load_adapter("torch"), residual).status == "pass"
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    idle = result_of(load_adapter("torch"), residual)
    assert (idle.status, idle.message[:24]) == ("inconclusive", "autocast was not engaged")
    assert result_of(load_adapter("torch"), case(spec.Linear("fc", 8, 8), shape=(5, 8))).status == "fail"
