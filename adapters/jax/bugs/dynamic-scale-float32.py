import jax
import jax.numpy as jnp
from flax.training.dynamic_scale import DynamicScale

jax.config.update("jax_enable_x64", True)
result = DynamicScale().value_and_grad(lambda weight: 0.1 * weight)(jnp.ones(()))
got, expected = result.grad.item(), 0.1
print("got", got, "expected", expected)
assert got == expected
