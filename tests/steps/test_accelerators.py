"""Recordings and golden steps with the arithmetic of GPUs, emulated on the CPU."""

import json
from contextlib import nullcontext
from functools import partial

import pytest
from own_steps import classified, torch, training

from conformance import compare, record
from conformance.steps.golden.fixture import Golden

pytest.importorskip("torch")

import gpu_arithmetic
from gpu_kernels import Graph, allowing, atomic, convnet, convolving, images, in_tf32, tokens

CONVNET = training(model=convnet, batch=images)
AUTOCAST = partial(torch.autocast, "cpu", cache_enabled=False)


def recorded(start, arguments, *, float64=False, **options):
    """`start` is a folder, or a golden fixture."""
    run, step, batches = arguments["build"](), arguments["step"], arguments["batches"]
    recorder = start if callable(start) else partial(record, start)
    with recorder(run["model"], run["optimizer"], **options) as recording:
        if float64:
            recording.float64(step, run, batches[0])
        for batch in batches:
            recording.step(loss=step(run, batch), batch=batch)
    return start


def noted(folder):
    return {step.get("precision") for step in json.loads((folder / "record.json").read_text())["steps"]}


@pytest.mark.parametrize("float64", [pytest.param(False, marks=pytest.mark.full), True])
def test_two_kinds_of_tf32_agree(ref, port, float64):
    with allowing("tf32", "matmul", "conv"):
        with in_tf32():
            recorded(ref, CONVNET, float64=float64)
        with in_tf32(truncate=True):
            compare(ref, recorded(port, CONVNET)).assert_ok()
            other = training(model=convnet, batch=images, loss=lambda *x: 1.2 * classified(*x))
            assert compare(ref, recorded(port, other)).status == "fail"
    assert noted(ref) == {"tf32"}


def test_tf32_against_float32_has_to_be_stated(ref, port):
    recorded(ref, CONVNET, float64=True)
    with allowing("tf32", "conv"), gpu_arithmetic.TF32Convolutions():
        result = compare(ref, recorded(port, CONVNET))
        assert (result.status, result.stage) == ("fail", "setup")
        assert 'state "precision": "tf32"' in result.diagnosis[0]
        compare(ref, recorded(port, CONVNET, float64=True, settings={"precision": "tf32"})).assert_ok()
    compare(port, ref).assert_ok()


def test_a_switch_for_layers_that_the_model_lacks_is_not_noted(ref):
    with allowing("tf32", "conv", "rnn"):
        assert noted(recorded(ref, training())) == {None}


@pytest.mark.parametrize("convolve", [gpu_arithmetic.winograd, gpu_arithmetic.fft_conv])
@pytest.mark.full
def test_a_plain_convolution_judges_another_algorithm(ref, port, convolve):
    arguments = training(model=partial(convnet, 1, depth=1), batch=images)
    recorded(ref, arguments, float64=True, activations=True)
    with convolving(convolve):
        compare(ref, recorded(port, arguments, activations=True)).assert_ok()


@pytest.mark.parametrize("float64", [False, True])
@pytest.mark.parametrize("arithmetic", [nullcontext, pytest.param(AUTOCAST, marks=pytest.mark.full)])
def test_a_step_that_adds_in_any_order_agrees_with_itself(ref, port, float64, arithmetic):
    arguments = training(model=Graph, batch=tokens)
    with atomic(), arithmetic():
        result = compare(
            recorded(ref, arguments, float64=float64), recorded(port, arguments, float64=float64)
        )
    result.assert_ok()
    assert any(row.gap for row in result.rows if row.stage == "gradient" and row.step == 2)


def test_golden_steps_that_add_in_any_order(tmp_path):
    def test(after, *, update=False):
        fixture = Golden(tmp_path / "test.py", "step", tmp_path / "scratch", update=update)
        recorded(fixture, training(model=partial(Graph, after), batch=tokens), float64=True).finish()

    with atomic():
        test(torch.tanh, update=True)
        test(torch.tanh)
        with pytest.raises(AssertionError, match="FAIL"):
            test(lambda x: (1.001 * x).tanh())
