import jax.numpy as jnp
import optax

optimizer, weight, got = optax.rprop(0.1), jnp.ones(()), []
state = optimizer.init(weight)
for _ in range(2):
    step, state = optimizer.update(jnp.ones(()), state, weight)
    weight = optax.apply_updates(weight, step)
    got.append(round(weight.item(), 6))
expected = [0.9, 0.78]  # a step of 0.1, then one of 0.12
print("got", got, "expected", expected)
assert got == expected
