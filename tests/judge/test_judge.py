from dataclasses import replace

import msgspec
import numpy as np
import pytest
from harness import correct_run, judged, with_step

from conformance.cases import catalogue
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.step import simulate
from conformance.results.finding import STAGES
from conformance.spec import State
from conformance.spec.inputs import generate


@pytest.fixture(scope="module")
def run():
    return correct_run("model/convnet")


def first_failure(case, inputs, record, **options):
    failure = judged(case, inputs, record, **options).failures[0]
    return failure.step, failure.stage, failure.tensor, failure.message


def test_a_correct_run_is_judged_in_every_stage_and_passes(run):
    judgement = judged(*run)
    assert not judgement.failures
    assert {finding.stage for finding in judgement.findings} == set(STAGES)


def test_a_verdict_repeats(run):
    assert judged(*run).findings == judged(*run).findings


def test_one_element_off_by_a_ten_thousandth_of_the_rms_fails(run):
    case, inputs, record = run
    grads = dict(record[0].steps[1].result.grads)
    nudged = grads["fc2.weight"] = grads["fc2.weight"].copy()
    nudged[3, 7] += 1e-4 * np.sqrt(np.square(nudged).mean())
    *place, message = first_failure(case, inputs, with_step(record, 2, result={"grads": grads}))
    assert place == [2, "gradient", "grad/fc2.weight"]
    assert message.startswith("1 of 68 elements off; worst at [3, 7]")


def test_an_error_does_not_spread_to_later_steps():
    case, inputs, _ = correct_run("sgd/mlp")
    off = replace(
        inputs.state, params={name: x * np.float32(1.01) for name, x in inputs.state.params.items()}
    )
    record = simulate(case, replace(inputs, state=off), Arithmetic(dtype="float32"))
    assert {finding.step for finding in judged(case, inputs, record).failures} == {0, 1}


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"loss": float("nan")}, ("forward", "loss")),
        ({"loss": float("inf")}, ("forward", "loss")),
        ({"output": np.zeros((1, 4), np.float32)}, ("forward", "output")),
        ({"output": np.zeros((8, 4), np.float64)}, ("setup", "output")),
        ({"input_grads": {}}, ("gradient", "input_grad/input")),
        ({"grads": {}}, ("gradient", "grad/conv.weight")),
        ({"left_grads": {}}, ("update", "left_grad/conv.weight")),
        ({"device": "meta"}, ("setup", "device")),
    ],
)
def test_nothing_vacuous_passes_in_a_result(run, result, expected):
    case, inputs, record = run
    assert first_failure(case, inputs, with_step(record, 1, result=result))[1:3] == expected


@pytest.mark.parametrize("part", ["params", "buffers", "slots"])
def test_a_state_that_lacks_a_part_fails(run, part):
    case, inputs, record = run
    assert first_failure(case, inputs, with_step(record, 3, state={part: {}}))[0] == 3


def test_an_empty_state_fails_before_the_first_step(run):
    case, inputs, record = run
    assert first_failure(case, inputs, (replace(record[0], initial=State({})),))[:2] == (0, "setup")


def test_a_shape_that_would_broadcast_fails(run):
    case, inputs, record = run
    params = record[0].steps[0].state.params
    record = with_step(record, 1, state={"params": params | {"fc1.bias": params["fc1.bias"][None]}})
    assert first_failure(case, inputs, record) == (
        1,
        "setup",
        "param/fc1.bias",
        "has shape (1, 17), should be (17,)",
    )


def test_nan_weights_do_not_match_the_replay_of_nan_gradients(run):
    case, inputs, record = run
    step = record[0].steps[2]
    grads, params = (
        {name: x * np.nan for name, x in named.items()} for named in (step.result.grads, step.state.params)
    )
    failures = judged(case, inputs, with_step(record, 3, {"grads": grads}, {"params": params})).failures
    assert {f"param/{name}" for name in params} <= {finding.tensor for finding in failures}


def test_a_run_on_the_cpu_does_not_pass_for_one_on_the_gpu(run):
    assert first_failure(*run, device="cuda")[2:] == ("device", "the tensors were on cpu, not on cuda")


@pytest.mark.parametrize(
    ("name", "param"), [("params/frozen-sgd", "fc1.weight"), ("bags/sum-sgd", "users.weight")]
)
def test_untouched_weights_have_to_keep_their_bits(name, param):
    case, inputs, record = correct_run(name)
    before, params = (step.state.params for step in record[0].steps[1:])
    moved = params[param].copy()
    untouched = tuple(np.argwhere(moved == before[param])[0])
    moved[untouched] = np.nextafter(moved[untouched], np.float32(9))
    record = with_step(record, 3, state={"params": params | {param: moved}})
    assert first_failure(case, inputs, record)[:3] == (3, "update", f"param/{param}")


def test_an_update_fused_into_backward_is_judged_end_to_end():
    case, inputs, record = correct_run("bags/sum-sgd")
    step = record[0].steps[2]
    grads = {name: g for name, g in step.result.grads.items() if name != "users.weight"}
    hidden = with_step(record, 3, result={"grads": grads, "hidden_grads": ("users.weight",)})
    assert not judged(case, inputs, hidden).failures
    params = step.state.params | {"users.weight": record[0].steps[1].state.params["users.weight"]}
    stuck = with_step(hidden, 3, state={"params": params})
    assert first_failure(case, inputs, stuck)[:3] == (3, "update", "param/users.weight")


def test_replicas_that_differ_by_one_bit_fail():
    case, inputs, (first, second) = correct_run("sgd/mlp", ranks=2)
    assert not judged(case, inputs, (first, second)).failures
    params = second.steps[2].state.params
    (second,) = with_step(
        (second,), 3, state={"params": params | {"fc2.bias": np.nextafter(params["fc2.bias"], 9)}}
    )
    assert first_failure(case, inputs, (first, second))[2:] == (
        "param/fc2.bias",
        "differs from rank 0's replica",
    )


def test_a_row_whose_gradient_all_but_cancels_still_has_a_bound():
    case = msgspec.structs.replace(catalogue()["bags/fresh-rowwise-adagrad"], seed=8)
    inputs = generate(case)
    record = simulate(case, inputs, Arithmetic(dtype="float32"))
    assert 0 < abs(record[0].steps[0].result.grads["users.weight"][10]).max() < 1e-6
    assert not judged(case, inputs, record).failures
