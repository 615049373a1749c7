"""JAX steps over four virtual devices. test_jax_steps.py runs this in a process that has them."""

from functools import partial

import numpy as np
import pytest
from jax_steps import (
    NnxNormed,
    classified,
    cross_entropy,
    examples,
    jax,
    jnp,
    labelled,
    logits,
    nnx_training,
    optax,
    training,
    weights,
)
from verdicts import assert_right, assert_wrong, each_of

P, NamedSharding = jax.sharding.PartitionSpec, jax.sharding.NamedSharding
MESH = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
GRID = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
mean, total = partial(jax.lax.pmean, axis_name="data"), partial(jax.lax.psum, axis_name="data")


def mapped(gradient, mesh=MESH, **options):
    return training(
        gradient=jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), **options)
    )


def reduced(of_loss, of_grads, **options):
    def gradient(params, batch):
        loss, grads = jax.value_and_grad(classified)(params, batch)
        return of_loss(loss), of_grads(grads)

    return mapped(gradient, **options)


def inside(reduce, **options):
    return mapped(jax.value_and_grad(lambda params, batch: reduce(classified(params, batch))), **options)


def outside(reduce):
    loss = jax.shard_map(
        lambda *given: reduce(classified(*given)), mesh=MESH, in_specs=(P(), P("data")), out_specs=P()
    )
    return training(loss)


def masked(is_weighed):
    def loss(params, batch):
        summed, count = (cross_entropy(logits(params, batch[0]), batch[1]) * batch[2]).sum(), batch[2].sum()
        return total(summed) / total(count) if is_weighed else mean(summed / count)

    arguments, valid = mapped(jax.value_and_grad(loss)), np.array([1, 1, 1, 0, 1, 1, 0, 1])
    return arguments | {"batches": [(*batch, valid) for batch in arguments["batches"]]}


def with_pmap(reduce):
    optimizer = optax.chain(optax.clip_by_global_norm(0.05), optax.adam(0.01))

    @partial(jax.pmap, axis_name="data", donate_argnums=(0, 1))
    def update(params, opt_state, batch):
        loss, grads = jax.value_and_grad(classified)(params, batch)
        updates, opt_state = optimizer.update(reduce(grads), opt_state)
        return optax.apply_updates(params, updates), opt_state, mean(loss)

    def step(run, batch):
        batch = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
        run["params"], run["opt_state"], loss = update(run["params"], run["opt_state"], batch)
        return loss[0]

    def build():
        return jax.tree.map(
            lambda x: jnp.stack([x] * 4), {"params": weights(), "opt_state": optimizer.init(weights())}
        )

    settings = {"optimizer": "adam", "lr": 0.01, "clip_norm": 0.05}
    return {"build": build, "step": step, "batches": list(map(examples, range(3))), "settings": settings}


def placed(arguments, mesh, spec=lambda _: P()):
    """The compiler shards the step."""

    def build():
        return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, spec(x))), arguments["build"]())

    batches = jax.device_put(arguments["batches"], NamedSharding(mesh, P("data")))
    return arguments | {"build": build, "batches": batches}


def fully_sharded():
    specs = jax.tree.map(lambda x: P(*[None] * (x.ndim - 1), "data"), weights())

    def loss(params, batch):
        whole = jax.tree.map(lambda x: jax.lax.all_gather(x, "data", axis=x.ndim - 1, tiled=True), params)
        return mean(classified(whole, batch))

    gradient = jax.shard_map(
        jax.value_and_grad(loss), mesh=MESH, in_specs=(specs, P("data")), out_specs=(P(), specs)
    )
    return training(gradient=gradient, settings={"optimizer": "adamw", "lr": 0.01, "weight_decay": 1e-4})


SUMMED = "a sum over the devices where a mean was meant"
PAIRS = {
    "psum of gradients": (lambda ok: reduced(mean, mean if ok else total, check_vma=False), SUMMED),
    "psum of both": (lambda ok: reduced(*[mean if ok else total] * 2, check_vma=False), SUMMED),
    "pmean of what shard_map has summed": (lambda ok: inside(mean) if ok else reduced(mean, mean), SUMMED),
    "psum in the loss": (lambda ok: outside(mean if ok else total), SUMMED),
    "psum under pmap": (lambda ok: with_pmap(mean if ok else total), SUMMED),
    "clip before the mean": (
        lambda ok: with_pmap(mean if ok else lambda grads: mean(optax.clip(0.01).update(grads, ())[0])),
        "the mean over the devices comes after a clip",
    ),
    "no reduction": (
        lambda ok: with_pmap(mean if ok else lambda grads: grads),
        "the devices end with other values",
    ),
    "mean of means": (masked, "mean of means.*a device is one"),
}
RIGHT = {
    "data parallel": lambda: placed(training(), MESH),
    "tensor parallel": lambda: placed(training(), GRID, lambda x: P(None, "model") if x.ndim == 2 else P()),
    "NNX": lambda: placed(nnx_training(NnxNormed, labelled), MESH),
    "on a grid": lambda: inside(mean, mesh=GRID),
    "fully sharded": fully_sharded,
}


@each_of(PAIRS)
def test_a_fault_is_named_and_its_twin_passes(row):
    make, cause = row
    assert_wrong(make(False), cause)
    assert_right(make(True))


@each_of(RIGHT)
def test_a_sharded_step_passes(row):
    assert_right(row())


@pytest.mark.parametrize("is_set", [False, True])
def test_a_mesh_with_explicit_axes(is_set):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    arguments = placed(training(lambda params, batch: jnp.square(logits(params, batch[0]) - 1).mean()), mesh)

    def step(run, batch):
        with jax.set_mesh(mesh):
            return arguments["step"](run, batch)

    assert_right(arguments | {"step": step} if is_set else arguments)
