import jax
import jax.numpy as jnp
import optax

jax.config.update("jax_enable_x64", True)
optimizer, weight = optax.MultiSteps(optax.sgd(1.0), 2), jnp.ones(())
state, update = optimizer.init(weight), jax.jit(optimizer.update)
for _ in range(2):
    step, state = update(jnp.full_like(weight, 0.1), state, weight)
    weight = optax.apply_updates(weight, step)
got, expected = weight.item(), 0.9
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-12
