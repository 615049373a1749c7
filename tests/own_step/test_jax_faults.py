"""Faulty JAX steps, each beside its fixed twin."""

from functools import partial

import numpy as np
from jax_steps import (
    Decoder,
    NnxNormed,
    Normed,
    classified,
    cross_entropy,
    jax,
    jnp,
    labelled,
    linen_training,
    logits,
    next_token,
    nnx,
    nnx_training,
    optax,
    sentences,
    through,
    training,
)
from verdicts import assert_right, assert_wrong, declared_as_noted, each_of


def swish(share, only_in=None):
    """`share` is of the second term of its derivative."""

    @jax.custom_vjp
    def own_swish(x):
        return x * jax.nn.sigmoid(x)

    def backward(x, g):
        gate = jax.nn.sigmoid(x)
        return (g * (gate + (share if only_in in (None, x.dtype) else 1) * x * gate * (1 - gate)),)

    own_swish.defvjp(lambda x: (own_swish(x), x), backward)
    return own_swish


def softsign(power):
    @jax.custom_jvp
    def own_softsign(x):
        return x / (1 + abs(x))

    own_softsign.defjvps(lambda t, _, x: t / (1 + abs(x)) ** power)
    return own_softsign


def centred(cut):
    def middle(x):
        return jnp.tanh(x - cut(x.mean(-1, keepdims=True)))

    return middle


def root(is_safe):
    return lambda x: jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1) if is_safe else x), 0)


def frozen_head(*, clips_all):
    clip, labels = optax.clip_by_global_norm(0.05), {"hidden": "trained", "head": "frozen"}
    trained = optax.adam(0.01) if clips_all else optax.chain(clip, optax.adam(0.01))
    masked = optax.multi_transform({"trained": trained, "frozen": optax.set_to_zero()}, labels)
    return optax.chain(clip, masked) if clips_all else masked


def accumulating(divisor, loss_divisor=2):
    def gradient(params, batch):
        def add(total, part):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(classified)(params, part)), None

        parts = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), batch)
        (loss, grads), _ = jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), parts)
        return loss / loss_divisor, jax.tree.map(lambda g: g / divisor, grads)

    return gradient


def in_halves(is_weighed, is_mapped=False):
    """The halves have unequal counts of valid labels."""
    valid = np.arange(8) < 5

    def gradient(params, batch):
        def loss(params, half):
            losses = cross_entropy(logits(params, half[0]), half[1]) * half[2]
            return losses.sum() / (batch[2].sum() if is_weighed else 2 * half[2].sum())

        of_half, halves = (
            partial(jax.value_and_grad(loss), params),
            jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), batch),
        )
        both = jax.vmap(of_half)(halves) if is_mapped else jax.lax.map(of_half, halves)
        return jax.tree.map(lambda x: x.sum(0), both)

    arguments = training(gradient=gradient)
    return arguments | {"batches": [(*batch, valid) for batch in arguments["batches"]]}


def remade_beside(optimizer):
    """It also computes the right update, and drops it."""

    def update(grads, state, params):
        optimizer.update(grads, state, params)
        return optimizer.update(grads, optimizer.init(params), params)

    return optax.GradientTransformation(optimizer.init, update)


def remade(optimizer):
    return optax.GradientTransformation(
        lambda _: (), lambda g, _, p: (optimizer.update(g, optimizer.init(p), p)[0], ())
    )


def chained(*parts):
    return training(optimizer=optax.chain(*parts))


CLIP, ADAM, DECAY, RATE = (
    optax.clip_by_global_norm(0.05),
    optax.scale_by_adam(),
    optax.add_decayed_weights(0.1),
    optax.scale(-0.01),
)
STATED = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1, "clip_norm": 0.05}
MOMENTUM = optax.sgd(0.1, 0.9)
ONLY_HEAD = {"hidden": False, "head": True}

# A function of whether the step is right, and the cause.
PAIRS = {
    "custom_vjp": (
        lambda ok: training(through(swish(1 if ok else 0.999))),
        r"the backward of own_swish in logits \(jax_steps.py:\d+\) is not the derivative",
    ),
    "custom_vjp in bf16 only": (
        lambda ok: training(
            through(lambda x: swish(1 if ok else 0.75, jnp.bfloat16)(x.astype(jnp.bfloat16)))
        ),
        "the backward of own_swish",
    ),
    "custom_vjp under remat": (
        lambda ok: training(through(jax.checkpoint(swish(1 if ok else 0.5)))),
        "own_swish",
    ),
    "custom_jvp": (lambda ok: training(through(softsign(2 if ok else 1))), "the backward of own_softsign"),
    "stop_gradient": (
        lambda ok: training(through(centred((lambda x: x) if ok else jax.lax.stop_gradient))),
        r"stop_gradient in middle \(test_jax_faults.py:\d+\) detaches",
    ),
    "stop_gradient under remat": (
        lambda ok: training(through(jax.checkpoint(centred((lambda x: x) if ok else jax.lax.stop_gradient)))),
        "stop_gradient in middle",
    ),
    "weights from a closure": (
        lambda ok: training(
            gradient=lambda old, batch: jax.value_and_grad(
                lambda new: classified(new, batch) + jnp.square((new if ok else old)["head"]["w"]).sum()
            )(old)
        ),
        "head.w is not the derivative.*other than through the argument",
    ),
    "where": (
        lambda ok: training(through(root(ok))),
        r"sqrt at test_jax_faults.py:\d+ gives NaN or infinity in the unused branch of a where",
    ),
    "batch statistics": (
        lambda ok: linen_training(Normed(), labelled, keeps_stats=ok),
        "batch statistics .* never written back to the run: stats.BatchNorm_0.mean",
    ),
    "optimizer state": (
        lambda ok: training(keeps=["params", "opt_state"][: 1 + ok]),
        "the optimizer's new state is never written back.*opt_state.0.mu",
    ),
    "a schedule's count": (
        lambda ok: training(
            optimizer=optax.sgd(lambda count: 0.1 / (1 + count)), keeps=["params", "opt_state"][: 1 + ok]
        ),
        "the optimizer's new state is never written back.*count",
    ),
    "optimizer made anew": (
        lambda ok: training(optimizer=optax.adam(0.01) if ok else remade(optax.adam(0.01))),
        "zero again in each step",
    ),
    "optimizer made anew, and stored": (
        lambda ok: training(optimizer=MOMENTUM if ok else remade_beside(MOMENTUM)),
        "zero again in each step",
    ),
    "weights": (
        lambda ok: training(keeps=["opt_state", "params"][: 1 + ok]),
        "new values of .*never written back",
    ),
    "NNX under jax.jit": (
        lambda ok: nnx_training(NnxNormed, labelled, jit=nnx.jit if ok else jax.jit),
        "never written back",
    ),
    "dropout key": (
        lambda ok: linen_training(Normed(), labelled, new_key=ok),
        r"the random key that is used at jax_steps.py:\d+ is the same in every step",
    ),
    "frozen gradients in the clip": (
        lambda ok: training(optimizer=frozen_head(clips_all=not ok)),
        "frozen parameters count in the clip's norm",
    ),
    "clip after Adam": (
        lambda ok: chained(*(CLIP, optax.adamw(0.01))[:: 1 if ok else -1]),
        "wrong order: clip_by_global_norm comes after scale_by_adam",
    ),
    "decay after the rate": (
        lambda ok: chained(ADAM, *(DECAY, RATE)[:: 1 if ok else -1]),
        "add_decayed_weights comes after the learning rate",
    ),
    "rate before Adam": (
        lambda ok: chained(*(ADAM, RATE)[:: 1 if ok else -1]),
        "scale_by_adam comes after the learning rate",
    ),
    "decay before Adam": (
        lambda ok: chained(CLIP, *(ADAM, DECAY)[:: 1 if ok else -1], RATE) | {"settings": STATED},
        "adamw-decay-coupled",
    ),
    "no clip": (lambda ok: chained(*[CLIP] * ok, ADAM, DECAY, RATE) | {"settings": STATED}, "has no effect"),
    "Optax's default decay": (
        lambda ok: (
            chained(CLIP, optax.adamw(0.01, **{"weight_decay": 0.1} if ok else {})) | {"settings": STATED}
        ),
        "adamw-decay-1e-4",
    ),
    "no sign": (lambda ok: chained(ADAM, optax.scale(-0.01 if ok else 0.01)), "up the gradient"),
    "masked passes gradients on": (
        lambda ok: chained(
            optax.masked(optax.adam(0.01), ONLY_HEAD),
            *[optax.masked(optax.set_to_zero(), {"hidden": True, "head": False})] * ok,
        ),
        "moves hidden.b, hidden.w up the gradient",
    ),
    "micro-batches not averaged": (
        lambda ok: training(gradient=accumulating(1 + ok)),
        "2 times the derivative",
    ),
    "micro-batches added up": (lambda ok: training(gradient=accumulating(1 + ok, 1 + ok)), "counts in full"),
    "mean of means": (in_halves, "mean of means"),
    "mean of means under vmap": (partial(in_halves, is_mapped=True), "mean of means"),
    "causal mask": (
        lambda ok: linen_training(Decoder(ahead=1 - ok), next_token, sentences),
        "sees a later one",
    ),
    "padding in the loss": (
        lambda ok: linen_training(
            Decoder(), next_token if ok else partial(next_token, counted=jnp.ones_like), sentences
        ),
        "labels of padding count",
    ),
    "view for a transpose": (
        lambda ok: training(through(lambda x: jnp.tanh(x.T.T if ok else x.T.reshape(x.shape)))),
        "head mixes the rows",
    ),
}


# These compile a model of their own.
COSTLY = ["causal mask", "padding in the loss", "NNX under jax.jit", "custom_jvp", "mean of means under vmap"]


@each_of(PAIRS, full=COSTLY)
def test_a_fault_is_named_and_its_twin_passes(row):
    make, cause = row
    assert_wrong(make(False), cause)
    assert_right(make(True))


@jax.custom_vjp
def reversal(x):
    return x


reversal.defvjp(lambda x: (x, None), lambda _, g: (-g,))


def straight_through(x):
    return x + jax.lax.stop_gradient(jnp.round(4 * x) / 4 - x)


@each_of({"reversal": reversal, "straight through": straight_through})
def test_a_surrogate_passes_as_its_note_declares_it_and_hides_no_other_fault(row):
    declared = declared_as_noted(assert_wrong(training(through(row)), "not the derivative"))
    assert_right(training(through(row), deliberate=declared))
    assert_wrong(
        training(
            through(lambda x: swish(0.5)(row(x)) if row is straight_through else row(x) + swish(0.5)(x)),
            deliberate=declared,
        ),
        "own_swish",
    )


def test_a_fixed_key_passes_as_its_note_declares_it():
    arguments = training(through(lambda x: jnp.tanh(x + jax.random.normal(jax.random.key(0), x.shape[1:]))))
    assert_right(arguments | {"deliberate": declared_as_noted(assert_wrong(arguments, "same in every step"))})


def test_a_key_from_an_unseeded_generator_does_not_repeat():
    arguments = linen_training(Normed(), labelled)

    def step(run, batch):
        run["key"] = jax.random.key(np.random.default_rng().integers(1 << 30))
        return arguments["step"](run, batch)

    assert_wrong(arguments | {"step": step}, "does not repeat")
