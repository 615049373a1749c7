"""The docs of `jax.grad` say: "Creates a function that evaluates the gradient of ``fun``"."""

import jax
import jax.numpy as jnp
from flax import linen as nn

images = jnp.ones((16, 24, 24, 1))
layer = nn.Conv(1, (1, 1), dtype=jnp.float16)  # mixed precision: the parameters are float32


def loss(variables):
    return layer.apply(variables, images).astype(jnp.float32).mean()


# The mean moves one for one with the bias. Its gradient is 9,216 equal terms, which the CPU adds in float16.
got, expected = jax.grad(loss)(layer.init(jax.random.key(0), images))["params"]["bias"].item(), 1.0
print("got", got, "expected", expected)
assert abs(got - expected) < 0.01
