"""Flax NNX, as the candidate and as the reference."""

import numpy as np
import pytest

from conformance import compare, record
from conformance.steps.golden.fixture import Golden

nnx = pytest.importorskip("flax.nnx")
jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")

BATCHES = [
    tuple(np.random.RandomState(i).standard_normal((8, n)).astype("f") for n in (9, 17)) for i in range(2)
]


class Net(nnx.Module):
    def __init__(self, dropout=0.0, momentum=0.9, seed=0):
        rngs = nnx.Rngs(seed)
        self.linear, self.norm = nnx.Linear(9, 17, rngs=rngs), nnx.BatchNorm(17, momentum=momentum, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


@nnx.jit
def backward(model, x, y):
    return nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)


def train(folder, chain, model=None, *, batches=BATCHES, slots=False, **options):
    model = model or Net()
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)
    with record(folder, model, optimizer, **options) as run:
        for batch in batches:
            loss, grads = backward(model, *batch)
            optimizer.update(model, grads)
            run.step(loss=loss, grads=grads, batch=batch, opt_state=optimizer.opt_state if slots else None)
    return folder


def test_against_pytorch_only_the_running_variance_differs(torch, ref, port):
    model = torch.nn.Sequential(torch.nn.Linear(9, 17), torch.nn.BatchNorm1d(17))
    weights = {"weight": torch.tensor(np.array(Net().linear.kernel[...]).T), "bias": torch.zeros(17)}
    model[0].load_state_dict(weights)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with record(ref, model, optimizer) as run:
        for x, y in BATCHES:
            optimizer.zero_grad()
            (loss := (model(torch.tensor(x)) - torch.tensor(y)).square().mean()).backward()
            optimizer.step()
            run.step(loss=loss, batch=(x, y))
    verdict = compare(ref, train(port, optax.adam(0.01), slots=True))
    assert [row.tensor for row in verdict.rows if not row.ok] == ["norm.var"]
    assert verdict.diagnosis[0].startswith("biased-running-variance")


def test_stated_settings_take_a_schedule_groups_and_a_clip(ref, port):
    rate = optax.linear_schedule(1e-3, 1e-2, 5)

    def chain(decay):
        mask = lambda params: jax.tree.map(lambda x: x.ndim > 1, params)  # noqa: E731
        return optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(rate, weight_decay=decay, mask=mask))

    groups = {"*.kernel": {"weight_decay": 0.1}}
    train(
        ref,
        chain(0.1),
        settings={"optimizer": "adamw", "lr": rate, "weight_decay": 0, "groups": groups, "clip_norm": 0.1},
    )
    assert compare(ref, train(port, chain(0.2))).diagnosis == ("AdamW.weight_decay is 0.2 instead of 0.1",)


def test_the_optimizers_state_shows_a_wrong_beta2_in_one_step(ref, port):
    train(ref, optax.adam(0.01), batches=BATCHES[:1], settings={"optimizer": "adam", "lr": 0.01})
    verdict = compare(ref, train(port, optax.adam(0.01, b2=0.99), batches=BATCHES[:1]))
    assert verdict.ok
    assert any("second step" in line for line in verdict.untested)
    verdict = compare(ref, train(port, optax.adam(0.01, b2=0.99), batches=BATCHES[:1], slots=True))
    assert verdict.diagnosis == ("Adam.beta2 is 0.99 instead of 0.999",)


def test_ademamix_put_together_from_its_parts_has_another_alpha(ref, port):
    def from_parts(**options):
        return optax.chain(optax.contrib.scale_by_ademamix(b3=0.9, **options), optax.scale(-0.01))

    train(
        ref,
        optax.contrib.ademamix(0.01, b3=0.9),
        settings={"optimizer": "ademamix", "lr": 0.01, "beta3": 0.9},
    )
    compare(ref, train(port, from_parts(alpha=5.0))).assert_ok()
    verdict = compare(ref, train(port, from_parts()))
    assert (verdict.status, verdict.diagnosis[0].split(":")[0]) == ("fail", "ademamix-alpha-6")


RMS = {"decay": 0.99, "eps_in_sqrt": False}
MIDWAY = {
    "adamax": (optax.adamax, {}, {"optimizer": "adamax"}),
    "adagrad": (
        optax.adagrad,
        {"initial_accumulator_value": 0, "eps": 0},
        {"optimizer": "adagrad", "eps": 0},
    ),
    "adadelta": (optax.adadelta, {}, {"optimizer": "adadelta"}),
    "rmsprop": (optax.rmsprop, RMS, {"optimizer": "rmsprop"}),
    "centred rmsprop with momentum": (
        optax.rmsprop,
        RMS | {"centered": True, "momentum": 0.5},
        {"optimizer": "rmsprop", "centered": True, "momentum": 0.5},
    ),
    "ademamix": (optax.contrib.ademamix, {}, {"optimizer": "ademamix"}),
    "lion": (optax.lion, {"weight_decay": 0}, {"optimizer": "lion", "weight_decay": 0}),
}


@pytest.mark.parametrize(("make", "options", "settings"), MIDWAY.values(), ids=MIDWAY)
def test_optax_state_from_the_middle_of_a_run_is_replayed(ref, port, make, options, settings):
    w, *grads = ({"w": x} for x in np.random.RandomState(0).standard_normal((3, 5, 7)).astype("f"))
    state = make(0.1, **options).update(grads[0], make(0.1, **options).init(w), w)[1]

    def run(folder, chain, state):
        with record(folder, params=w, opt_state=state, settings=settings | {"lr": 0.1}) as recording:
            new = optax.apply_updates(w, chain.update(grads[1], state, w)[0])
            recording.step(loss=1.0, grads=grads[1], params=new)
        return folder

    chain = make(0.1, **options)
    compare(run(ref, chain, state), run(port, chain, state)).assert_ok()
    assert compare(ref, run(port, chain, chain.init(w))).status == "fail"


def test_golden_steps_start_from_the_stored_weights(tmp_path):
    def run(seed, update):
        golden, model = (
            Golden(tmp_path / "test.py", "step", tmp_path / "scratch", update=update),
            Net(seed=seed),
        )
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
        with golden(model, optimizer) as recording:
            loss, grads = backward(model, *BATCHES[0])
            optimizer.update(model, grads)
            recording.step(loss=loss, grads=grads)
        golden.finish()
        return model.linear.kernel[...].tolist()

    assert run(0, update=True) == run(1, update=False)


def test_live_dropout(ref, port):
    verdict = compare(train(ref, optax.adam(0.01)), train(port, optax.adam(0.01), Net(dropout=0.5)))
    assert verdict.diagnosis == ("dropout is live in the candidate only: dropout",)
