import jax
import jax.numpy as jnp
import optax

optimizer = optax.MultiSteps(optax.apply_if_finite(optax.sgd(0.1), max_consecutive_errors=100), 2)
weight = jnp.ones(())
state, update = optimizer.init(weight), jax.jit(optimizer.update)
for gradient in [jnp.inf] + [1.0] * 11:  # one step to skip, then five to take
    step, state = update(jnp.full_like(weight, gradient), state, weight)
    weight = optax.apply_updates(weight, step)
got, expected = weight.item(), 0.5
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-6
