import jax
import jax.numpy as jnp
import optax

jax.config.update("jax_enable_x64", True)
optimizer, weight = optax.adafactor(0.1, multiply_by_parameter_scale=False), jnp.ones(())
state, update = optimizer.init(weight), jax.jit(optimizer.update)
for gradient in (2.0, 1.0):
    step, state = update(jnp.full_like(weight, gradient), state, weight)
    weight = optax.apply_updates(weight, step)
second_moment = (1 - 2**-0.8) * 2.0**2 + 2**-0.8 * 1.0**2
got, expected = weight.item(), 0.9 - 0.1 / second_moment**0.5
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-12
