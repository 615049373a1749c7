"""The docs of `jax.grad` say: "Creates a function that evaluates the gradient of ``fun``"."""

import jax
import jax.numpy as jnp
from flax import linen as nn

images = jnp.ones((8, 32, 32, 1))
layer = nn.Conv(1, (1, 1), dtype=jnp.bfloat16)  # mixed precision: the parameters are float32


def loss(variables):
    return layer.apply(variables, images).astype(jnp.float32).mean()


# The mean moves one for one with the bias. Its gradient is 8,192 equal terms, which the CPU adds in bfloat16.
got, expected = jax.grad(loss)(layer.init(jax.random.key(0), images))["params"]["bias"].item(), 1.0
print("got", got, "expected", expected)
print("likewise, the average of ones is", nn.avg_pool(images.astype(jnp.bfloat16), (32, 32)).max())
assert abs(got - expected) < 0.05
