"""A user's component in place of that of JAX, Flax or Optax."""

from typing import NamedTuple

import pytest
from components import assert_pass, result_of

from conformance import spec
from conformance.adapter import InputError
from conformance.adapters.jax import Stored, swap

jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
jnp = jax.numpy

pytestmark = pytest.mark.slow


class Velocity(NamedTuple):
    velocity: dict


def heavy_ball(learning_rate, momentum):
    """Its velocity is the spec's momentum times minus the rate."""

    def update(grads, state, params=None):
        new = jax.tree.map(lambda v, g: momentum * v - learning_rate * g, state.velocity, grads)
        return new, Velocity(new)

    return optax.GradientTransformation(lambda params: Velocity(jax.tree.map(jnp.zeros_like, params)), update)


def test_an_optimizer_with_a_slot_in_another_scale():
    stored = Stored("velocity", decode=lambda x, lr: x / -lr, encode=lambda x, lr: x * -lr)
    assert_pass(swap(spec.SGD, heavy_ball, state={"momentum_buffer": stored}), "sgd/momentum")
    assert (
        result_of(swap(spec.SGD, heavy_ball, state={"momentum_buffer": "velocity"}), "sgd/momentum").status
        == "fail"
    )
    with pytest.raises(
        InputError, match="keeps no momentum_buffer for each parameter in its state, which has velocity"
    ):
        result_of(swap(spec.SGD, heavy_ball), "sgd/momentum")


def test_a_moment_in_bf16_has_to_be_declared_and_used():
    def adam(dtype, state):
        return swap(spec.Adam, lambda learning_rate: optax.adam(learning_rate, mu_dtype=dtype), state=state)

    declared = {"exp_avg": Stored(dtype="bfloat16")}
    assert_pass(adam(jnp.bfloat16, declared), "adam/mlp")
    assert result_of(adam(jnp.bfloat16, {}), "adam/mlp").status == "fail"
    assert result_of(adam(None, declared), "adam/mlp").status == "inconclusive"


def test_flaxs_convention_does_not_excuse_a_one_pass_variance_in_another_layer():
    def one_pass(x, weight, bias, eps):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) - mean * mean + eps) * weight + bias

    result = result_of(swap(spec.LayerNorm, one_pass), "layernorm/large-mean")
    assert (result.status, result.diagnosis[0].split(":")[0]) == ("fail", "norm-one-pass-variance")


@jax.jit
def fused(error):
    return jnp.square(error).mean()


@pytest.mark.parametrize(
    ("of_error", "status"),
    [
        (fused, "pass"),
        (lambda error: [fused(error), jnp.mean(error * error)][1], "inconclusive"),
        (
            lambda error: jax.lax.cond(error[0, 0] > 1e9, fused, lambda x: jnp.mean(x * x), error),
            "inconclusive",
        ),
    ],
    ids=["used", "thrown away", "in a branch"],
)
def test_a_loss_passes_only_if_its_kernel_gives_the_result(of_error, status):
    adapter = swap(spec.MSE, lambda output, target: of_error(output - target), kernel="fused")
    assert result_of(adapter, "loss/mse").status == status


@pytest.mark.parametrize(("ahead", "status"), [(0, "pass"), (1, "fail")])
def test_an_optimizer_may_keep_the_schedules_count_anywhere(ahead, status):
    def injected(learning_rate, momentum, weight_decay):
        sgd = optax.inject_hyperparams(optax.sgd)(lambda count: learning_rate(count + ahead), momentum)
        return optax.chain(optax.add_decayed_weights(weight_decay), sgd)

    assert result_of(swap(spec.SGD, injected), "schedule/cosine-sgd").status == status


def test_attention_and_a_compiler():
    assert_pass(swap(spec.Attention, jax.nn.dot_product_attention), "attention/causal-padded")
    assert_pass(swap("compile", jax.jit), "sgd/mlp")
    assert result_of(swap("compile", lambda function: function), "sgd/mlp").status == "inconclusive"
