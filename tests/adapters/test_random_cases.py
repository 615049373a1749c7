"""Cases that nobody chose: each passes on the real frameworks, and fails with a fault planted."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance import spec
from conformance.faults.fault import rewrite, setting
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.spec.inputs import generate

SEEDED = settings(derandomize=True, database=None, deadline=None)
sizes = st.integers(3, 19)


def logarithmic(low, high):
    return st.floats(low, high).map(lambda exponent: float(f"{10**exponent:.3g}"))


rate, eps, decay = logarithmic(-3, -1), logarithmic(-9, -4), st.just(0.0) | logarithmic(-3, -1)
beta1, beta2 = (logarithmic(low, -0.5).map(lambda x: 1 - x) for low in (-1.5, -3))
optimizers = st.one_of(
    st.builds(spec.SGD, lr=rate, momentum=beta1, nesterov=st.booleans(), weight_decay=decay),
    st.builds(spec.Adam, lr=rate, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay),
    st.builds(spec.AdamW, lr=rate, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay),
    st.builds(spec.Adagrad, lr=rate, eps=eps, weight_decay=decay),
)
activations = st.sampled_from([spec.GELU(), spec.SiLU(), spec.Tanh(), spec.Sigmoid()])  # no kinks


@st.composite
def cases(draw):
    """Of what all three frameworks have."""
    examples, width, model = draw(st.integers(5, 11)), draw(sizes), []
    shape = (examples, width)
    if draw(st.booleans()):
        channels, stride = draw(st.integers(2, 4)), draw(st.integers(1, 2))
        shape, width = (examples, 2, 5, 7), channels * (4 // stride + 1) * (6 // stride + 1)
        model += [spec.Conv("conv", 2, channels, (3, 3), stride, padding=1)]
        model += [spec.BatchNorm("bn", channels, draw(eps))] * draw(st.booleans())
        model += [draw(activations), spec.Flatten()]
    for depth in range(draw(st.integers(0, 2))):
        inputs, width = width, draw(sizes)
        model += [spec.Linear(f"fc{depth}", inputs, width, bias=draw(st.booleans()))]
        model += [spec.LayerNorm(f"norm{depth}", width, draw(eps))] * draw(st.booleans())
        model += [draw(activations)]
    return spec.Case(
        name="random",
        model=(*model, spec.Linear("out", width, draw(sizes))),
        data=spec.Data(shape),
        loss=draw(st.sampled_from([spec.MSE(), spec.CrossEntropy(), spec.CrossEntropy(label_smoothing=0.1)])),
        optimizer=draw(optimizers),
        start=spec.Start(steps_done=draw(st.sampled_from([0, 3, 40]))),
        steps=2,
        seed=draw(st.integers(1, 1000)),
    )


@SEEDED
@given(cases())
def test_a_case_survives_json(case):
    assert msgspec.json.decode(msgspec.json.encode(case), type=spec.Case) == case


@pytest.mark.parametrize("examples", [6, pytest.param(100, marks=pytest.mark.full)])
@pytest.mark.parametrize("backend", ["torch", "jax", pytest.param("megengine", marks=pytest.mark.megengine)])
def test_it_passes_and_fails_with_the_rate_a_hundredth_too_high(backend, examples):
    pytest.importorskip(backend)

    @settings(SEEDED, max_examples=examples)
    @given(cases())
    def check(case):
        job = Job(case, generate(case), engine.adapter.modes[0].name)
        faulty = rewrite(case, setting(type(case.optimizer), lr=case.optimizer.lr * 1.01))
        (_, right), (_, wrong) = engine.attempts([job, Job(faulty, job.inputs, job.mode)])
        passed, failed = engine.verdict(job, right, None), engine.verdict(job, wrong, None)
        assert passed.status in ("pass", "convention"), passed
        assert (failed.status, failed.stage) == ("fail", "update")

    with Engine(backend) as engine:
        check()
