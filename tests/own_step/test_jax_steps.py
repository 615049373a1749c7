"""The ways in which people write a JAX step."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from jax_steps import (
    NnxNormed,
    classified,
    examples,
    jax,
    jnp,
    labelled,
    logits,
    nnx,
    nnx_training,
    optax,
    through,
    training,
    weights,
)
from manual import blocks
from verdicts import assert_right, assert_undecided, assert_wrong, each_of

from conformance import verify_step
from conformance.errors import InputError

BATCHES = list(map(examples, range(3)))
SGD = {"optimizer": "sgd", "lr": 0.1}
gradient = jax.value_and_grad(classified)


def plain(step, build=lambda: {"params": weights()}, **arguments):
    return {"build": build, "step": step, "batches": BATCHES, **arguments}


def descended(params, grads, rate=0.1):
    return jax.tree.map(lambda p, g: p - rate * g, params, grads)


def by_hand(run, batch):
    loss, grads = gradient(run["params"], batch)
    if not np.isfinite(float(loss)):
        raise ValueError("diverged")
    run["params"] = descended(run["params"], grads)
    return {"loss": loss.item()}


def clipped_by_hand(run, batch):
    loss, grads = gradient(run["params"], batch)
    run["params"] = descended(run["params"], grads, 0.1 * jnp.minimum(1, 0.05 / optax.tree.norm(grads)))
    return loss


def adam_by_hand(run, batch):
    loss, grads = gradient(run["params"], batch)
    run["m"] = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, run["m"], grads)
    run["v"] = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, run["v"], grads)
    run["params"] = descended(
        run["params"], jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + 1e-8), run["m"], run["v"]), 1e-3
    )
    return loss


def with_moments():
    return {"params": weights()} | dict.fromkeys("mv", jax.tree.map(jnp.zeros_like, weights()))


def tempered(run, batch):
    loss, grads = jax.value_and_grad(lambda p: jnp.exp(-p["t"]) * classified(p, batch) + p["t"])(
        run["params"]
    )
    run["params"] = descended(run["params"], grads)
    return loss


def maximised(params, batch):
    objective, grads = jax.value_and_grad(lambda params: -classified(params, batch))(params)
    return objective, jax.tree.map(jnp.negative, grads)


def in_a_python_loop(run, batch, divisor=2, leaves_grads=False):
    halves = [jax.jit(gradient)(run["params"], (batch[0][at::2], batch[1][at::2])) for at in range(2)]
    grads = jax.tree.map(lambda a, b: (a + b) / divisor, halves[0][1], halves[1][1])
    run.update({"params": descended(run["params"], grads)} | ({"grads": grads} if leaves_grads else {}))
    return sum(float(loss) for loss, _ in halves) / 2


def with_vjp(run, batch):
    loss, pull_back = jax.vjp(lambda params: classified(params, batch), run["params"])
    run["params"] = descended(run["params"], pull_back(jnp.ones(()))[0])
    return loss


def with_train_state():
    from flax.training.train_state import TrainState

    @partial(jax.jit, donate_argnums=0)
    def update(state, batch):
        loss, grads = gradient(state.params, batch)
        return state.apply_gradients(grads=grads), loss

    def step(run, batch):
        run["state"], loss = update(run["state"], batch)
        run["ema"] = optax.incremental_update(run["state"].params, run["ema"], 0.01)
        return loss

    start = TrainState.create(
        apply_fn=None, params=weights(), tx=optax.adam(lambda count: 0.01 * (count + 1))
    )
    settings = {"optimizer": "adam", "lr": lambda done: 0.01 * (done + 1)}
    return plain(step, lambda: {"state": start, "ema": start.params}, settings=settings)


def with_a_dynamic_scale():
    from flax.training.dynamic_scale import DynamicScale

    def loss(params, batch):
        narrow = jax.tree.map(lambda x: x.astype(jnp.float16), (params, batch[0]))
        return 8 * classified(narrow[0], (narrow[1], batch[1])).astype("f")

    @jax.jit
    def update(params, scale, batch):
        scale, is_finite, value, grads = scale.value_and_grad(loss)(params, batch)
        return jax.tree.map(partial(jnp.where, is_finite), descended(params, grads), params), scale, value

    def step(run, batch):
        run["params"], run["scale"], value = update(run["params"], run["scale"], batch)
        return value

    return plain(step, lambda: {"params": weights(), "scale": DynamicScale()})


def adversarial(run, batch):
    def judged(critic, x):
        return logits(critic, x).mean(-1)

    def made(maker):
        return jnp.tile(logits(maker, batch[0]), 2)[:, : batch[0].shape[1]]

    def critic_loss(critic):
        penalty = jnp.square(jax.grad(lambda x: judged(critic, x).sum())(batch[0])).mean()
        return (
            jax.nn.softplus(judged(critic, made(run["maker"])) - judged(critic, batch[0]) ** 2).mean()
            + penalty
        )

    run["critic"] = descended(run["critic"], jax.grad(critic_loss)(run["critic"]))
    loss, grads = jax.value_and_grad(lambda maker: -judged(run["critic"], made(maker)).mean())(run["maker"])
    run["maker"] = descended(run["maker"], grads)
    return loss


def row_by_row(params, batch):
    each = jax.vmap(lambda x, y: gradient(params, (x[None], y[None])))(*batch)
    return jax.tree.map(lambda x: x.mean(0), each)


def branching(x):
    x = jax.lax.cond(x.sum() > 1e3, jnp.sin, jnp.tanh, x)
    return x @ jnp.linalg.solve(jnp.eye(8) * 2 + x.T @ x / 64, jnp.eye(8))


def mid_run():
    arguments = training(optimizer=optax.adam(0.01), settings={"optimizer": "adam", "lr": 0.01})
    arguments["step"](run := arguments["build"](), BATCHES[0])
    return arguments | {"build": lambda: dict(run)}


RIGHT = {
    "by hand, with no jit": lambda: plain(by_hand, settings=SGD),
    "Adam by hand": lambda: plain(adam_by_hand, with_moments),
    "a parameter that starts as a number": lambda: plain(
        tempered, lambda: {"params": weights() | {"t": 0.0}}
    ),
    "negated gradients of an objective": lambda: training(gradient=maximised, deliberate=["ascent"]),
    "a declared ascent": lambda: training(
        optimizer=optax.chain(optax.scale(-1), optax.adam(0.01)), deliberate=["ascent"]
    ),
    "NumPy weights": lambda: plain(by_hand, lambda: {"params": jax.tree.map(np.array, weights())}),
    "clipped by hand": lambda: plain(clipped_by_hand, settings=SGD | {"clip_norm": 0.05}),
    "micro-batches in a Python loop": lambda: plain(in_a_python_loop, settings=SGD),
    "gradients left in the run": lambda: plain(partial(in_a_python_loop, leaves_grads=True), settings=SGD),
    "jax.vjp": lambda: plain(with_vjp),
    "TrainState, donated, with an average": with_train_state,
    "a loss scale that overflows at first": with_a_dynamic_scale,
    "two losses and a gradient penalty": lambda: plain(
        adversarial, lambda: {"critic": weights(), "maker": weights()}
    ),
    "vmap of grad": lambda: training(gradient=row_by_row),
    "cond and a linear solve": lambda: training(through(branching)),
    "MultiSteps": lambda: training(optimizer=optax.MultiSteps(optax.adam(0.01), 4)),
    "a clip by value": lambda: training(optimizer=optax.chain(optax.clip(0.01), optax.sgd(0.1))),
    "injected settings": lambda: training(
        optimizer=optax.apply_if_finite(optax.inject_hyperparams(optax.adamw)(0.01), 3)
    ),
    "from the middle of a run": mid_run,
}


@each_of(RIGHT, full=["vmap of grad", "cond and a linear solve", "two losses and a gradient penalty"])
def test_a_correct_step_passes(row):
    assert_right(row())


@pytest.mark.parametrize("leaves_grads", [False, True])
def test_a_sum_by_hand_is_told_from_the_rate(leaves_grads):
    assert_wrong(
        plain(partial(in_a_python_loop, divisor=1, leaves_grads=leaves_grads)), "2 times the derivative"
    )


def test_a_step_that_maximises_what_it_returns_has_to_say_so():
    assert_undecided(training(gradient=maximised), "ascent")


def test_the_manuals_example():
    exec(blocks("docs/own-step-jax.md", "python")[0], {})


def test_the_users_objects_are_left_as_they_were():
    metrics, calls, arguments = nnx.metrics.Average(), [], nnx_training(NnxNormed, labelled)
    grad, cut = jax.vjp, jax.custom_vjp.__call__

    def step(run, batch):
        metrics.update(values=(loss := arguments["step"](run, batch)))
        calls.append(1)
        return loss

    assert_right(arguments | {"step": step})
    assert (int(metrics.count[...]), calls, jax.vjp, jax.custom_vjp.__call__) == (0, [], grad, cut)
    assert np.isfinite(step(arguments["build"](), BATCHES[0]))


def twice(run, batch):
    by_hand(run, batch)
    return by_hand(run, batch)


@each_of(
    {
        "no gradient": (plain(lambda run, batch: classified(run["params"], batch)), "takes no gradient"),
        "weights outside the run": (
            plain(lambda _, batch: gradient(weights(), batch)[0]),
            "keep the parameters",
        ),
        "two updates": (plain(twice), "give it one update"),
        "MultiSteps, stated": (
            training(optimizer=optax.MultiSteps(optax.sgd(0.1), 2), settings=SGD),
            "MultiSteps",
        ),
        "a misspelt name": (plain(by_hand, deliberate=["hiden.w"]), "did you mean 'hidden.w'"),
    }
)
def test_bad_input_is_refused(row):
    with pytest.raises(InputError, match=row[1]):
        verify_step(**row[0])


@pytest.mark.parametrize("chosen", ["pmean", pytest.param("not pmean", marks=pytest.mark.full)])
def test_over_four_devices(chosen):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("jax_devices.py"), "-k", chosen]
    done = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]
