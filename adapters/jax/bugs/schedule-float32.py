import jax
import jax.numpy as jnp
import optax

jax.config.update("jax_enable_x64", True)
optimizer, weight = optax.sgd(optax.linear_schedule(0.1, 0.4, 3)), jnp.ones(())
state = optimizer.init(weight)
for _ in range(2):  # at rates of 0.1 and 0.2
    step, state = optimizer.update(jnp.ones(()), state, weight)
    weight = optax.apply_updates(weight, step)
got, expected = weight.item(), 0.7
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-12
