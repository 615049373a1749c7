"""A large tensor's update is bounded on a sample of its elements, and its reference stores one."""

from dataclasses import replace

import numpy as np
import pytest
from harness import correct_run, judged, with_step

from conformance.oracle.expect.step import first_step
from conformance.runner.references import References

CASE = "kernel/chunks-sgd"


@pytest.fixture(scope="module")
def run():
    return correct_run(CASE)


def test_the_correct_step_passes(run):
    assert not judged(*run).failures


@pytest.mark.parametrize("index", [1, 65_536])
def test_one_wrong_element_is_found_wherever_it_is(run, index):
    case, inputs, record = run
    state = record[0].steps[0].state
    weight = state.params["fc.weight"].copy()
    weight.flat[index] *= 1 + 1e-5
    wrong = with_step(record, 1, state={"params": state.params | {"fc.weight": weight}})
    (failure,) = (each for each in judged(case, inputs, wrong).failures if each.stage == "update")
    assert failure.message.startswith(f"1 of 66563 elements off; worst at {list(divmod(index, 259))}")


def test_a_gradient_that_is_handed_on_keeps_every_bit(run):
    case, inputs, record = run
    grads = record[0].steps[0].result.grads
    handed = grads["fc.weight"].copy()
    handed.flat[7] = np.nextafter(handed.flat[7], np.float32(1))
    wrong = with_step(record, 1, result={"handed_grads": grads | {"fc.weight": handed}})
    assert [each.tensor for each in judged(case, inputs, wrong).failures] == ["handed_grad/fc.weight"]


def test_a_reference_holds_a_run_to_its_sample(run, tmp_path):
    case, inputs, _ = run
    shared, own = References(), References(tmp_path)
    assert shared.stored(CASE)["param/fc.weight"].shape == (256,)
    moved = {name: x + 1e-3 for name, x in first_step(case, inputs).items()}
    own.entries = {CASE: type(shared.entries[CASE])(shared.entries[CASE].case, own.add_file(CASE, moved))}
    failures = judged(*run).held_to(own.load(case, inputs)[0]).failures
    assert "256 of 66563 elements off" in next(f.message for f in failures if f.tensor == "param/fc.weight")


def test_replicas_may_differ_in_their_bits_only_where_each_computed_its_own_gradient():
    def one_bit_apart(record):
        step = record[1].steps[-1]
        grads, params = (
            arrays | {"fc2.bias": np.nextafter(arrays["fc2.bias"], np.float32(9))}
            for arrays in (step.result.grads, step.state.params)
        )
        result = replace(step.result, grads=grads, handed_grads=grads, left_grads=grads)
        last = replace(step, result=result, state=replace(step.state, params=params))
        return record[0], replace(record[1], steps=(*record[1].steps[:-1], last))

    case, inputs, (alone,) = correct_run("sgd/mlp")
    assert not judged(case, inputs, one_bit_apart((alone, alone))).failures
    reduced = one_bit_apart(correct_run("sgd/mlp", ranks=2)[2])
    assert [each.message for each in judged(case, inputs, reduced).failures] == [
        "differs from rank 0's replica"
    ]
