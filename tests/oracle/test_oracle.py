from dataclasses import replace

import array_api_strict
import msgspec
import numpy as np
import pytest

from conformance import spec
from conformance.cases import catalogue, is_small
from conformance.curation.references import float64_twin
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.backward import backward
from conformance.oracle.expect.structure import named_state
from conformance.oracle.step import simulate
from conformance.oracle.tensor import constant
from conformance.oracle.update import apply, memory_of, settings_of, update
from conformance.spec.inputs import generate


def one_of_each(key, without=()):
    """A small case for each distinct value of `key`."""
    cases = {
        key(case): case
        for case in reversed(catalogue().values())
        if is_small(case) and spec.features(case).isdisjoint(without)
    }
    return [pytest.param(case, id=case.name) for case in cases.values() if not case.data.whole_numbers]


# By design, their gradients are not the loss's slope.
SURROGATES = {
    "fp8linear",
    "embedding.padding_idx",
    "embedding.scale_grad_by_freq",
    "table.scale_grad_by_freq",
}


@pytest.mark.parametrize(
    "case", one_of_each(lambda case: (case.model, case.loss, case.data.micro_batches), without=SURROGATES)
)
def test_gradients_match_finite_differences(case):
    case = msgspec.structs.replace(case, injections=())
    case, inputs = float64_twin(case, generate(case))
    state, batch, random = inputs.state, inputs.batches[0], np.random.RandomState(0)
    (exact,) = backward(case, [state], batch, Arithmetic())

    def loss_with_param(name, step):
        moved = replace(state, params=state.params | {name: state.params[name] + step})
        return backward(case, [moved], batch, Arithmetic())[0].loss.numpy()

    def loss_with_input(name, step):
        parts = np.split(step, np.cumsum(case.data.micro_batches[:-1], dtype=int))
        pairs = zip(batch.micro_batches, parts, strict=True)
        moved = tuple(replace(m, arrays=m.arrays | {name: m.arrays[name] + part}) for m, part in pairs)
        return backward(case, [state], replace(batch, micro_batches=moved), Arithmetic())[0].loss.numpy()

    assert exact.grads
    for loss, grads in ((loss_with_param, exact.grads), (loss_with_input, exact.input_grads)):
        for name, gradient in grads.items():
            direction, h = random.standard_normal(gradient.shape), 1e-7
            slope = (loss(name, h * direction) - loss(name, -h * direction)) / (2 * h)
            assert np.vdot(gradient.numpy(), direction) == pytest.approx(slope, rel=1e-5, abs=1e-6), name


@pytest.mark.slow
@pytest.mark.parametrize("case", one_of_each(lambda case: spec.features(case) - {"case.layout"}))
def test_the_formulas_need_only_the_array_api_standard(case):
    inputs = generate(case)
    strict, plain = (
        simulate(case, inputs, arithmetic)[0].steps[-1]
        for arithmetic in (Arithmetic(array_api_strict), Arithmetic())
    )
    assert strict.result.loss == pytest.approx(plain.result.loss, rel=1e-9)
    for name, x in named_state(case, plain.state).items():
        np.testing.assert_allclose(
            named_state(case, strict.state)[name], x, rtol=1e-9, atol=1e-9, err_msg=name
        )


@pytest.mark.parametrize(
    ("optimizer", "gradients", "weight"),
    [
        (spec.SGD(lr=0.5), [1], 0.5),
        (spec.SGD(lr=0.1, momentum=0.9), [1, 1], 1 - 0.1 - 0.19),
        (spec.SGD(lr=0.1, momentum=0.9, nesterov=True), [1], 1 - 0.19),
        (spec.RMSprop(lr=0.1), [1e-4], 0.000999),
        (spec.Adagrad(lr=0.1), [1e-5], 0.900001),
        (spec.Adam(lr=0.1, amsgrad=True), [1, 0], 0.833028),
        (spec.Lion(lr=0.1, weight_decay=0.5), [-3], 0.95 + 0.1),
        (spec.AdEMAMix(lr=0.1, beta3=0.5, weight_decay=0.5), [2, 2], (0.95 - 0.35) * 0.95 - 0.475),
        (spec.RowwiseAdagrad(lr=0.1), [2, 2], 1 - 0.1 - 0.1 / 2**0.5),
    ],
)
def test_steps_worked_out_on_paper(optimizer, gradients, weight):
    model, exact = (spec.Linear("fc", 1, 1, bias=False),), Arithmetic()
    case = spec.Case(name="", model=model, data=spec.Data((1, 1)), loss=spec.MSE(), optimizer=optimizer)
    state = spec.State({"fc.weight": np.ones((1, 1))})
    for gradient in gradients:
        new = update(
            case, state, {"fc.weight": constant(np.full((1, 1), gradient), exact)}, spec.Batch(()), exact
        )
        slots = {name: x.numpy() for name, x in new.slots["fc.weight"].items()}
        state = spec.State({"fc.weight": new.params["fc.weight"].numpy()}, slots={"fc.weight": slots})
    assert state.params["fc.weight"].item() == pytest.approx(weight, abs=1e-6)


@pytest.mark.parametrize("kind", spec.Optimizer.__args__)
def test_an_optimizer_is_elementwise_if_it_says_so(kind):
    def first_after_step(w, g):
        o, exact = kind(lr=0.1), Arithmetic()
        w, g = constant(w, exact), constant(g, exact)
        memory = memory_of(o, w, {name: abs(w) for name, s in o.slots(w.shape).items() if s.shape is None})
        return apply(kind, settings_of(o, exact), w, g, memory)[0].numpy()[0, 0]

    w, g = np.random.RandomState(0).standard_normal((2, 3, 4))
    alike = [
        first_after_step(w, x) == first_after_step(w[:1, :1], x[:1, :1]) for x in (g, g * (g != g[0, 0]))
    ]
    assert all(alike) == kind.elementwise


def test_ranks_without_batchnorm_add_up_to_the_single_device_step():
    case = catalogue()["accumulate/ignored-labels-adamw"]
    (single,), ranks = (simulate(case, generate(case), Arithmetic(), count) for count in (1, 2))
    assert sum(rank.steps[0].result.loss for rank in ranks) == pytest.approx(
        single.steps[0].result.loss, rel=1e-12
    )
    for name, x in single.steps[-1].state.params.items():
        np.testing.assert_allclose(ranks[1].steps[-1].state.params[name], x, rtol=1e-10)
