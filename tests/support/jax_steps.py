"""Small JAX training steps for `verify_step`, put together from parts."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
nn = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
jnp = jax.numpy

FEATURES, WIDTH, CLASSES, ROWS, TOKENS, LENGTH = 6, 8, 4, 8, 11, 7
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def examples(seed):
    random = np.random.RandomState(seed)
    return random.standard_normal((ROWS, FEATURES)).astype(np.float32), random.randint(CLASSES, size=ROWS)


def sentences(seed):
    """Rows of unequal lengths."""
    random = np.random.RandomState(seed)
    mask = np.arange(LENGTH) < np.array([[7], [4], [6], [3]])
    return {"input_ids": random.randint(1, TOKENS, mask.shape) * mask, "mask": mask.astype(np.int32)}


def weights():
    random = np.random.RandomState(0)
    shapes = {"hidden": (FEATURES, WIDTH), "head": (WIDTH, CLASSES)}
    return {
        name: {"w": jnp.array(random.standard_normal(shape) / 2, "f"), "b": jnp.zeros(shape[1])}
        for name, shape in shapes.items()
    }


def logits(params, x, middle=jnp.tanh):
    hidden = middle(x @ params["hidden"]["w"] + params["hidden"]["b"])
    return hidden @ params["head"]["w"] + params["head"]["b"]


def through(middle):
    return lambda params, batch: cross_entropy(logits(params, batch[0], middle), batch[1]).mean()


classified = through(jnp.tanh)


def training(loss=classified, optimizer=None, *, gradient=None, keeps=("params", "opt_state"), **arguments):
    """`verify_step`'s arguments, for a plain pytree."""
    optimizer, gradient = optimizer or optax.adamw(0.01), gradient or jax.value_and_grad(loss)

    @jax.jit
    def update(params, opt_state, batch):
        value, grads = gradient(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return {"params": optax.apply_updates(params, updates), "opt_state": opt_state}, value

    def build():
        return {"params": weights(), "opt_state": optimizer.init(weights())}

    def step(run, batch):
        new, value = update(run["params"], run["opt_state"], batch)
        run.update({name: new[name] for name in keeps})
        return value

    return {"build": build, "step": step, "batches": list(map(examples, range(3))), **arguments}


def linen_training(
    model, loss, batch=examples, optimizer=None, *, new_key=True, keeps_stats=True, **arguments
):
    """`loss(apply, batch)` calls the model through `apply`."""
    optimizer, batches = optimizer or optax.adamw(0.01), list(map(batch, range(3)))
    made = {}

    def initialised(*inputs):
        output, made["variables"] = model.init_with_output(
            {"params": jax.random.key(0), "dropout": jax.random.key(1)}, *inputs
        )
        return output

    variables = jax.jit(lambda: (loss(initialised, batches[0]), made["variables"])[1])()

    @jax.jit
    def update(params, stats, opt_state, key, batch):
        def with_stats(params):
            def apply(*inputs):
                held = {"params": params, "batch_stats": stats}
                output, made["new"] = model.apply(
                    held, *inputs, rngs={"dropout": key}, mutable=["batch_stats"]
                )
                return output

            return loss(apply, batch), made["new"]["batch_stats"]

        (value, stats), grads = jax.value_and_grad(with_stats, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), stats, opt_state, value

    def build():
        params, stats = jax.tree.map(jnp.copy, (variables["params"], variables.get("batch_stats", {})))
        return {
            "params": params,
            "stats": stats,
            "opt_state": optimizer.init(params),
            "key": jax.random.key(2),
        }

    def step(run, batch):
        following, key = jax.random.split(run["key"])
        run["params"], stats, run["opt_state"], value = update(
            run["params"], run["stats"], run["opt_state"], key, batch
        )
        run["key"], run["stats"] = (
            following if new_key else run["key"],
            stats if keeps_stats else run["stats"],
        )
        return float(value)

    return {"build": build, "step": step, "batches": batches, **arguments}


def nnx_training(make, loss, batch=examples, optimizer=None, jit=nnx.jit, **arguments):
    optimizer = optimizer or optax.adamw(0.01)

    @jit
    def update(model, optimizer, batch):
        value, grads = nnx.value_and_grad(loss)(model, batch)
        optimizer.update(model, grads)
        return value

    def build():
        model = make(nnx.Rngs(0))
        return {"model": model, "optimizer": nnx.Optimizer(model, optimizer, wrt=nnx.Param)}

    def step(run, batch):
        return update(run["model"], run["optimizer"], batch)

    return {"build": build, "step": step, "batches": list(map(batch, range(3))), **arguments}


def labelled(apply, batch):
    return cross_entropy(apply(batch[0]).astype("f"), batch[1]).mean()


def next_token(apply, batch, counted=lambda mask: mask):
    tokens, weight = batch["input_ids"], counted(batch["mask"][:, 1:])
    return (cross_entropy(apply(tokens)[:, :-1].astype("f"), tokens[:, 1:]) * weight).sum() / weight.sum()


class Normed(nn.Module):
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(False, dtype=self.dtype)(nn.Dense(WIDTH, dtype=self.dtype)(x))
        return nn.Dense(CLASSES, dtype=self.dtype)(nn.Dropout(0.2, deterministic=False)(nn.relu(x)))


class Decoder(nn.Module):
    dtype: object = jnp.float32
    ahead: int = 0  # positions that a token sees beyond itself

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(TOKENS, WIDTH, dtype=self.dtype)
        x, mask = embed(tokens), jnp.tri(tokens.shape[1], k=self.ahead, dtype=bool)
        attention = nn.MultiHeadAttention(2, dtype=self.dtype)
        x = x + attention(nn.LayerNorm(dtype=self.dtype)(x), mask=mask[None, None])
        return embed.attend(x + nn.gelu(nn.Dense(WIDTH, dtype=self.dtype)(x), approximate=False))


class NnxNormed(nnx.Module):
    def __init__(self, rngs, dtype=jnp.float32):
        self.hidden = nnx.Linear(FEATURES, WIDTH, dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))
