"""Mistakes planted in the real frameworks' dropout, under the unchanged adapters."""

import numpy as np
import pytest
from components import result_of
from harness import check_here, correct_run, judged, with_step

from conformance import spec
from conformance.runner.backends import load_adapter

torch = pytest.importorskip("torch")
functional = torch.nn.functional
dropout = functional.dropout


def from_one_seed(x, rate):
    torch.manual_seed(7)
    return dropout(x, rate)


def with_other_backward(x, rate):
    other = dropout(x, rate)
    return dropout(x, rate).detach() + (other - other.detach())


def at_rate(rate):
    return lambda x, due: x * (torch.rand_like(x) >= rate) / (1 - due)


@pytest.mark.parametrize(
    ("wrong", "name", "stage", "cause"),
    [
        (lambda x, rate: dropout(x, rate) * (1 - rate), "mlp", "forward", "dropout-unscaled"),
        (lambda x, rate: x * 1, "mlp", "forward", "dropout-off"),
        (at_rate(0.7), "mlp", "forward", "dropout-keeps-its-rate"),
        (at_rate(0.4), "mlp", "forward", None),
        (lambda x, rate: dropout(x, 0.25), "mlp", "forward", "Dropout.rate is 0.25 instead of 0.3"),
        (from_one_seed, "mlp", "forward", "mask-repeats-each-step"),
        (from_one_seed, "two-layers", "forward", None),
        (with_other_backward, "mlp", "gradient", None),
    ],
)
def test_a_wrong_dropout_fails(monkeypatch, wrong, name, stage, cause):
    monkeypatch.setattr(functional, "dropout", wrong)
    result = check_here("torch", f"dropout/{name}")
    assert (result.status, result.stage) == ("fail", stage)
    assert [each.partition(":")[0] for each in result.diagnosis] == ([cause] if cause else [])


def test_stochastic_depth_that_drops_elements_fails(monkeypatch):
    monkeypatch.setattr(functional, "dropout1d", dropout)
    assert check_here("torch", "dropout/stochastic-depth").diagnosis[0].startswith("depth-drops-elements")


def test_a_checkpoint_without_the_generator_repeats_the_first_mask(monkeypatch):
    monkeypatch.setattr(torch, "set_rng_state", lambda _: None)
    (failure,) = check_here("torch", "dropout/resumed").failures
    assert (failure.step, failure.tensor) == (3, "mask/drop, equal to the first step's")


def test_a_key_that_jax_does_not_fold_gives_two_layers_one_mask(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(jax.random, "fold_in", lambda key, _: key)
    result = check_here("jax", "dropout/two-layers", "eager")
    assert result.diagnosis[0].startswith("mask-repeats-each-layer")


@pytest.mark.parametrize(
    ("masks", "problem"),
    [({}, "missing"), ({"drop": np.ones((24, 49))}, "is float64 (24, 49), should be bool (24, 49)")],
)
def test_a_step_without_its_mask_does_not_pass(masks, problem):
    case, inputs, record = correct_run("dropout/mlp")
    first = judged(case, inputs, with_step(record, 1, result={"masks": masks})).failures[0]
    assert (first.stage, first.tensor) == ("setup", "mask/drop")
    assert problem in first.message


def test_a_result_says_when_its_draws_are_too_few():
    def evidence(examples):
        model = spec.Linear("fc", 3, 3), spec.Dropout("drop", 0.3)
        case = spec.Case(
            name="c", model=model, data=spec.Data((examples, 3)), loss=spec.MSE(), optimizer=spec.SGD(lr=0.1)
        )
        return result_of(load_adapter("numpy"), case).evidence

    assert "too few draws to show that the masks of drop change" in evidence(4)
    assert evidence(40) == ""
