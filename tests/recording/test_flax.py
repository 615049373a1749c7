"""Flax NNX, as the candidate and as the reference."""

import numpy as np
import pytest

from conformance import compare, record

nnx = pytest.importorskip("flax.nnx")
jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")

BATCHES = [
    tuple(np.random.RandomState(i).standard_normal((8, n)).astype("f") for n in (9, 17)) for i in range(2)
]


class Net(nnx.Module):
    def __init__(self, dropout=0.0, momentum=0.9):
        rngs = nnx.Rngs(0)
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


def test_live_dropout(ref, port):
    verdict = compare(train(ref, optax.adam(0.01)), train(port, optax.adam(0.01), Net(dropout=0.5)))
    assert verdict.diagnosis == ("dropout is live in the candidate only: dropout",)
